#include "kernels/cuda/decode.h"

#include "kernels/cuda/combine.h"
#include "kernels/cuda/encoder.h"
#include "kernels/cuda/packed_matrix.h"
#include "kernels/gemm.h"

namespace mantissa::cuda {
namespace {

using ValueOfCode = std::array<float, kThreads>;

// Builds a table of every code's value in shared memory. Every thread of the block must call this.
__device__ const ValueOfCode& values_of_codes(const ElementFormat& element) {
  auto& values = shared<ValueOfCode>();
  if (threadIdx.x < 1U << element.bits) values[threadIdx.x] = decode(element, threadIdx.x);
  __syncthreads();
  return values;
}

// Decodes one pack, applying the block scales but not the tensor scale.
__device__ __forceinline__ Pack decode_pack(const PackedMatrix& matrix, const ValueOfCode& values,
                                            uint64_t stream, Place place) {
  const int bits = matrix.spec.element.bits;
  Pack pack = pack_of([&](int i) { return values[stream >> (i * bits) & ((1U << bits) - 1)]; });
  if (matrix.block_scales == nullptr) return pack;
  const auto for_each_element = [&](BlockScale format, const void* per_block) {
    const auto of = [&](int i) {
      return read_block_scale(format, per_block, matrix.block_at(place.row, place.column + i));
    };
    const float first = of(0);
    const bool alike = matrix.packs_lie_in_one_block();
    return pack_of([&](int i) { return alike || i >= place.count ? first : of(i); });
  };
  if (matrix.zero_points != nullptr) {
    const Pack zero_points = for_each_element(BlockScale::fp32, matrix.zero_points);
    unrolled([&](int i) { pack[i] -= zero_points[i]; });
  }
  const Pack scales = for_each_element(matrix.spec.block_scale, matrix.block_scales);
  return pack_of([&](int i) { return pack[i] * scales[i]; });
}

__global__ void decode_kernel(MatrixGrid grid, const __grid_constant__ PackedMatrix matrix, Values out) {
  const Place place = grid.place();
  const uint64_t stream =
      place.count > 0 ? load_codes(matrix.codes_at(place.row, place.column), matrix.spec.element.bits) : 0;
  const ValueOfCode& values = values_of_codes(matrix.spec.element);
  if (place.count == 0) return;
  Pack pack = decode_pack(matrix, values, stream, place);
  if (matrix.tensor_scale != nullptr)
    unrolled([&, scale = *matrix.tensor_scale](int i) { pack[i] *= scale; });
  out.store(place.row * grid.columns + place.column, place.count, pack);
}

// Each warp multiplies one row of the matrix by up to `Rows` inputs. It loads several packs before it uses
// any, since one pack of codes for each thread would leave the memory idle.
template <int Rows>
__global__ void row_product_kernel(Values x, int inputs, const __grid_constant__ PackedMatrix matrix,
                                   const float* bias, Values out) {
  constexpr int kAtOnce = 4;
  constexpr int64_t kStride = int64_t{kWarp} * kPack;
  const ValueOfCode& values = values_of_codes(matrix.spec.element);
  const int64_t row = thread_number() / kWarp;
  if (row >= matrix.rows) return;
  std::array<float, Rows> sums{};
  for (int64_t first = int64_t{lane()} * kPack; first < matrix.columns; first += kAtOnce * kStride) {
    std::array<uint64_t, kAtOnce> streams{};
    unrolled<kAtOnce>([&](int i) {
      if (const int64_t column = first + i * kStride; column < matrix.columns)
        streams[i] = load_codes(matrix.codes_at(row, column), matrix.spec.element.bits);
    });
    unrolled<kAtOnce>([&](int i) {
      const Place place{row, first + i * kStride, count_from(first + i * kStride, matrix.columns)};
      if (place.count == 0) return;
      const Pack weights = decode_pack(matrix, values, streams[i], place);
      unrolled<Rows>([&](int input) {
        if (input < inputs)
          sums[input] += dot(x.load(input * matrix.columns + place.column, place.count), weights);
      });
    });
  }
  const float scale = matrix.tensor_scale != nullptr ? *matrix.tensor_scale : 1;
  unrolled<Rows>([&](int input) {
    const float sum = across_lanes(sums[input], Add()) * scale;
    if (lane() == 0 && input < inputs)
      out.store(input * matrix.rows + row, 1, {sum + (bias != nullptr ? bias[row] : 0)});
  });
}

}  // namespace

void decode_packed(const QuantizedTensor& matrix, bool with_tensor_scale, const Tensor& out) {
  PackedMatrix packed(matrix);
  if (!with_tensor_scale) packed.tensor_scale = nullptr;
  const MatrixGrid grid(matrix.rows, matrix.columns);
  launch(decode_kernel, grid, grid, packed, out);
}

void multiply_rows(const Tensor& x, const QuantizedTensor& matrix, const Tensor& bias, const Tensor& out) {
  launch(x.rows() <= 2 ? row_product_kernel<2> : row_product_kernel<kernels::kFewRows>,
         {ceil_div(matrix.rows, kThreads / kWarp)}, x, static_cast<int>(x.rows()), PackedMatrix(matrix),
         bias.data<float>(), out);
}

}  // namespace mantissa::cuda
