#include "quant/gguf/rows.h"

#include "core/codec.h"
#include "kernels/cpu/team.h"
#include "kernels/elementwise.h"
#include "kernels/embedding.h"
#include "kernels/quantize.h"
#include "quant/gguf/block_fit.h"
#include "quant/grid.h"
#include "quant/matrices.h"

namespace mantissa::gguf {
namespace {

std::string pack_rows(const std::vector<int32_t>& rows, int64_t columns, Type type,
                      FunctionRef<Block(int64_t row, int64_t first)> block_at) {
  const BlockType& layout = describe(type);
  const int64_t blocks = columns / layout.values;
  std::string bytes(rows.size() * blocks * layout.bytes, '\0');
  cpu::parallel_for(std::ssize(rows), [&](int64_t row) {
    for (int64_t block = 0; block < blocks; ++block)
      layout.pack(block_at(rows[row], block * layout.values),
                  reinterpret_cast<uint8_t*>(&bytes[(row * blocks + block) * layout.bytes]));
  });
  return bytes;
}

}  // namespace

std::string encode_rows(const Tensor& matrix, const std::vector<int32_t>& rows, Type type,
                        const std::vector<float>& importance) {
  const BlockType& layout = describe(type);
  if (type == Type::mxfp4) return copy_rows(kernels::quantize(matrix, format_named("mxfp4")), rows, type);
  if (layout.part_values == 0) {
    const DType dtype = type == Type::f32 ? DType::fp32 : (type == Type::f16 ? DType::fp16 : DType::bf16);
    const Tensor values = kernels::converted(kernels::embed(matrix, indices_on(Device::cpu, rows)), dtype);
    return {values.data<char>(), static_cast<size_t>(values.bytes())};
  }
  const std::span<const float> values = matrix.floats();
  return pack_rows(rows, matrix.columns(), type, [&](int64_t row, int64_t first) {
    return fit_block(
        type, values.subspan(row * matrix.columns() + first, layout.values),
        importance.empty() ? std::span(importance) : std::span(importance).subspan(first, layout.values));
  });
}

bool has_grid_of(Type type, const QuantizedTensor& matrix) {
  const QuantSpec& spec = matrix.spec;
  if (matrix.columns % 32 != 0 || (spec.block_scale != BlockScale::none && matrix.block().columns % 32 != 0))
    return false;
  if (type == Type::mxfp4)
    return spec.element == format_named("e2m1").element && spec.block_scale == BlockScale::e8m0 &&
           spec.tensor_scale == TensorScale::none;
  if (spec.element.kind != ElementFormat::Kind::integer) return false;
  if (type == Type::q4_1) return spec.element.bits <= 4;
  return spec.zero_point == ZeroPoint::none &&
         (type == Type::q8_0 || (type == Type::q4_0 && spec.element.bits <= 4));
}

std::string copy_rows(const QuantizedTensor& matrix, const std::vector<int32_t>& rows, Type type) {
  const Grid grid(matrix);
  ElementFormat whole_numbers = matrix.spec.element;
  const float unit = power_of_two(-std::exchange(whole_numbers.fraction_bits, 0));
  const auto lowest = static_cast<float>(type == Type::q8_0 ? -128 : -8);
  return pack_rows(rows, matrix.columns, type, [&](int64_t row, int64_t first) {
    Block block{.scale = grid.scale(row, first) * unit};
    block.minimum = (grid.zero_point(row, first) - lowest) * block.scale;
    for (int index = 0; index < 32; ++index) {
      const uint32_t code = grid.code(row, first + index);
      block.codes[index] =
          type == Type::mxfp4 ? code : static_cast<uint32_t>(decode(whole_numbers, code) - lowest);
    }
    return block;
  });
}

}  // namespace mantissa::gguf
