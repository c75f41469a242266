#include "models/hf/packed_tensors.h"

#include <cstring>

#include "core/check.h"
#include "core/host_device.h"
#include "kernels/elementwise.h"
#include "precision/fixed_grid.h"

namespace mantissa {
namespace {

using Piece = PackedWeight::Piece;

// The tensors that one module stores for one piece of a packed weight. A tensor that the format does not need
// has an empty name.
struct Layout {
  Layout(const std::string& prefix, const LayerFormat& format, Storage storage, int64_t rows,
         int64_t columns) {
    const QuantSpec& spec = format.weights;
    const int bits = storage == Storage::int32_words ? spec.element.width() : spec.element.bits;
    const auto named = [&](const char* suffix, const char* type, const Shape& shape) {
      return StoredTensor{prefix + suffix, type, shape};
    };
    if (storage == Storage::int32_words) {
      codes = named("weight_packed", "I32", {rows, ceil_div(columns * bits, 32)});
      shape = named("weight_shape", "I64", {2});
      offset = bits == 8 ? 0x80 : (bits == 4 ? 0x88 : 0xAA);
    } else if (storage == Storage::dense) {
      codes = named("weight", "F32", {rows, columns});
    } else if (storage == Storage::int8 || storage == Storage::fp8 || storage == Storage::mxfp8) {
      codes = named("weight", storage == Storage::int8 ? "I8" : "F8_E4M3", {rows, columns});
    } else {
      codes = named("weight_packed", "U8", {rows, ceil_div(columns * bits, 8)});
    }
    const BlockShape block = QuantizedTensor{spec, rows, columns}.block();
    const Shape blocks{ceil_div(rows, block.rows), ceil_div(columns, block.columns)};
    const char* scale_type = spec.block_scale == BlockScale::fp32
                                 ? "F32"
                                 : (spec.block_scale == BlockScale::e8m0 ? "U8" : "F8_E4M3");
    if (spec.block_scale != BlockScale::none) block_scales = named("weight_scale", scale_type, blocks);
    if (spec.tensor_scale != TensorScale::none)
      tensor_scale = named(block_scales.name.empty() ? "weight_scale" : "weight_global_scale", "F32", {1});
    if (spec.zero_point != ZeroPoint::none) {
      zero_points = storage == Storage::int32_words
                        ? named("weight_zero_point", "I32", blocks.with(0, ceil_div(blocks[0] * bits, 32)))
                        : named("weight_zero_point", storage == Storage::own ? "F32" : "I8", blocks);
    }
    if (format.inputs && format.inputs->tensor_scale == TensorScale::delayed)
      input_scale = named(
          format.inputs->block_scale == BlockScale::none ? "input_scale" : "input_global_scale", "F32", {1});
  }

  std::array<StoredTensor*, 6> all() {
    return {&codes, &shape, &block_scales, &tensor_scale, &zero_points, &input_scale};
  }

  StoredTensor codes, shape, block_scales, tensor_scale, zero_points, input_scale;
  // XOR with this flips each code's top bit, which converts between two's complement and offset binary.
  uint8_t offset = 0;
};

// A "global_scale" tensor holds the multiplier that quantises, and any other scale holds its reciprocal. Each
// of these two functions is its own inverse, so it serves for both reading and writing.
float as_multiplier(const StoredTensor& tensor, float stored) {
  return tensor.name.ends_with("global_scale") ? stored : 1 / stored;
}
float as_scale(const StoredTensor& tensor, float stored) {
  return tensor.name.ends_with("global_scale") ? 1 / stored : stored;
}

// In int32 storage, one word packs the zero points of consecutive rows. Only widths that divide a word are
// written so.
Tensor stored_zero_points(const QuantizedTensor& matrix, const StoredTensor& stored) {
  if (stored.type == "F32") return matrix.zero_points;
  Tensor out = Tensor::zeros({stored.bytes()}, DType::u8);
  const int64_t blocks = matrix.zero_points.columns();
  for (int64_t index = 0; const float point : matrix.zero_points.floats()) {
    const int64_t bit = index / blocks * matrix.spec.element.bits;
    if (stored.type == "I8") {
      out.data<int8_t>()[index] = static_cast<int8_t>(point);
    } else {
      out.data<uint32_t>()[bit / 32 * blocks + index % blocks] |=
          static_cast<uint32_t>(static_cast<int>(point) - matrix.spec.element.lowest) << bit % 32;
    }
    ++index;
  }
  return out;
}

void read_zero_points(const Tensor& content, const StoredTensor& stored, const QuantizedTensor& matrix) {
  if (stored.floating_dtype()) return kernels::convert(content, matrix.zero_points);
  const ElementFormat& element = matrix.spec.element;
  const int64_t blocks = matrix.zero_points.columns();
  for (int64_t index = 0; float& point : matrix.zero_points.floats()) {
    point = static_cast<float>(
        stored.type == "I8"
            ? content.data<int8_t>()[index]
            : BitFields{content.data<uint32_t>() + index % blocks, blocks, element.width()}.at(index /
                                                                                               blocks) +
                  element.lowest);
    ++index;
  }
}

void append_piece(const Piece& piece, const Layout& layout, std::vector<TensorToWrite>& tensors) {
  const QuantizedTensor& matrix = piece.matrix;
  const auto add = [&](const StoredTensor& stored, std::function<Tensor()> content) {
    if (!stored.name.empty()) tensors.push_back({stored, std::move(content)});
  };
  add(layout.codes, [=] {
    Tensor out = Tensor::empty({layout.codes.bytes()}, DType::u8);
    copy_codes(matrix.codes, out, matrix, layout.offset);
    return out;
  });
  add(layout.shape, [=] {
    return Tensor::from_ints({4},
                             {static_cast<int32_t>(matrix.rows), 0, static_cast<int32_t>(matrix.columns), 0});
  });
  add(layout.block_scales, [=] { return matrix.block_scales; });
  add(layout.tensor_scale,
      [=] { return Tensor::scalar(as_scale(layout.tensor_scale, matrix.tensor_scale.item())); });
  add(layout.zero_points, [=] { return stored_zero_points(matrix, layout.zero_points); });
  add(layout.input_scale,
      [=] { return Tensor::scalar(as_multiplier(layout.input_scale, piece.input_multiplier.item())); });
}

struct StoredPiece {
  void read_codes(const Tensor& stored, QuantizedTensor& matrix) const {
    const ElementFormat& element = matrix.spec.element;
    if (storage == Storage::dense) {
      matrix = FixedGrid(matrix).round(kernels::converted(stored, DType::fp32));
    } else if (storage == Storage::int8 && element.width() < 8) {
      set_integers(
          matrix, [&](int64_t row, int64_t column) { return stored.data<int8_t>()[row * columns + column]; });
    } else if (storage == Storage::int32_words && 8 % element.width() != 0) {
      set_integers(matrix, [&](int64_t row, int64_t column) {
        return BitFields{stored.data<uint32_t>() + row * layout.codes.shape[1], 1, element.width()}.at(
                   column) +
               element.lowest;
      });
    } else {
      copy_codes(stored, matrix.codes, matrix, layout.offset);
    }
  }

  Piece read(const WeightFiles& files) const {
    Piece piece{QuantizedTensor::empty(format.weights, rows, columns, Device::cpu), format.inputs};
    QuantizedTensor& matrix = piece.matrix;
    if (matrix.block_scales.defined())
      matrix.block_scales.flat().copy_from(
          kernels::converted(files.read(layout.block_scales), matrix.block_scales.dtype()).flat());
    if (matrix.zero_points.defined())
      read_zero_points(files.read(layout.zero_points), layout.zero_points, matrix);
    if (matrix.tensor_scale.defined())
      kernels::fill(matrix.tensor_scale,
                    as_scale(layout.tensor_scale, files.read(layout.tensor_scale).item()));
    read_codes(files.read(layout.codes), matrix);
    if (layout.input_scale.name.empty()) return piece;
    const float multiplier = as_multiplier(layout.input_scale, files.read(layout.input_scale).item());
    piece.input_multiplier = Tensor::scalar(multiplier);
    if (input_zero_point)
      piece.input_offset = static_cast<float>(*files.read(*input_zero_point).data<int8_t>()) / multiplier;
    return piece;
  }

  LayerFormat format;
  Storage storage;
  int64_t rows, columns;
  Layout layout;
  std::optional<StoredTensor> input_zero_point{};
};

StoredPiece claim_piece(const std::string& prefix, const LayerFormat& format, Storage storage, int64_t rows,
                        int64_t columns, Unclaimed& unclaimed) {
  StoredPiece piece{format, storage, rows, columns, Layout(prefix, format, storage, rows, columns)};
  Layout& layout = piece.layout;
  // Some writers give the same bytes another type, and older ones did not pack the zero points.
  const auto is_stored_as = [&](const StoredTensor& tensor, const char* type) {
    return unclaimed.has(tensor.name) && unclaimed.find(tensor.name)->type == type;
  };
  if (is_stored_as(layout.shape, "I32")) layout.shape.type = "I32";
  if (layout.block_scales.type == "U8" && is_stored_as(layout.block_scales, "F8_E8M0"))
    layout.block_scales.type = "F8_E8M0";
  if (is_stored_as(layout.zero_points, "I8"))
    layout.zero_points = {layout.zero_points.name, "I8", layout.block_scales.shape};
  for (StoredTensor* tensor : layout.all()) {
    if (!tensor->name.empty())
      *tensor = unclaimed.claim(tensor->name, tensor->shape, tensor->type == "F32" ? "" : tensor->type);
  }
  // Older writers also stored zero points for symmetric formats, where they are all zero.
  for (const char* unused : {"weight_zero_point", "input_zero_point"}) unclaimed.drop(prefix + unused);
  return piece;
}

Tensor read_order(const WeightFiles& files, const StoredTensor& stored) {
  Tensor order = Tensor::empty(stored.shape, DType::int32);
  std::memcpy(order.data(), files.read(stored).data(), order.bytes());
  std::vector<int32_t> sorted(order.ints().begin(), order.ints().end());
  std::ranges::sort(sorted);
  require(sorted.front() == 0 && sorted.back() == order.elements() - 1 &&
              std::ranges::adjacent_find(sorted) == sorted.end(),
          "{}: {} does not name each channel once", files.path(), stored.name);
  return order;
}

}  // namespace

std::vector<TensorToWrite> tensors_of(const PackedWeight& weight, const std::vector<StoredModule>& modules) {
  const LayerPacking packing = LayerPacking::of(weight);
  std::vector<TensorToWrite> tensors;
  std::vector<int32_t> order;
  for (const Piece& piece : weight.pieces) {
    const bool is_first = &piece == weight.pieces.data();
    for (int64_t first = 0; const auto& [name, rows] : modules) {
      require(first % piece.matrix.block().rows == 0,
              "{} cannot be stored: blocks of {} rows reach into it from the module before", name,
              piece.matrix.block().rows);
      Piece own = piece;
      own.matrix = piece.matrix.slice(std::exchange(first, first + rows), rows);
      append_piece(own,
                   {name + (is_first ? "." : ".outlier_"), is_first ? packing.format : packing.outlier_format,
                    packing.storage, rows, own.matrix.columns},
                   tensors);
    }
    if (piece.channels.defined())
      order.insert(order.end(), piece.channels.ints().begin(), piece.channels.ints().end());
  }
  if (!order.empty())
    tensors.push_back({{modules[0].name + ".input_order", "I32", {std::ssize(order)}},
                       [order] { return Tensor::from_ints({std::ssize(order)}, order); }});
  if (const Tensor& gains = weight.input_gains; gains.defined())
    tensors.push_back({{modules[0].name + ".input_gains", "F32", gains.shape()}, [gains] { return gains; }});
  return tensors;
}

PackedSource claim_packed(const LayerPacking& packing, const StoredMatrix& module, Unclaimed& unclaimed) {
  const auto& [name, rows, columns, is_embedding, first_name] = module;
  require(packing.outliers < columns, "{} has {} inputs, which are too few for {} outliers", name, columns,
          packing.outliers);
  std::vector pieces{
      claim_piece(name + ".", packing.format, packing.storage, rows, columns - packing.outliers, unclaimed)};
  if (packing.has_input_zero_point)
    pieces[0].input_zero_point = unclaimed.claim(name + ".input_zero_point", {1}, "I8");
  if (packing.outliers > 0)
    pieces.push_back(claim_piece(name + ".outlier_", packing.outlier_format, packing.storage, rows,
                                 packing.outliers, unclaimed));
  // Modules that run as one GEMM share these two.
  std::optional<StoredTensor> order, gains;
  if (packing.outliers > 0 || (packing.storage == Storage::own && unclaimed.has(first_name + ".input_order")))
    order = unclaimed.claim(first_name + ".input_order", {columns}, "I32");
  if (packing.storage == Storage::own && unclaimed.has(first_name + ".input_gains"))
    gains = unclaimed.claim(first_name + ".input_gains", {columns});
  return [=, files = unclaimed.files()] {
    PackedWeight weight;
    const Tensor channels = order ? read_order(*files, *order) : Tensor();
    for (int64_t first = 0; const StoredPiece& piece : pieces) {
      weight.pieces.push_back(piece.read(*files));
      if (order)
        weight.pieces.back().channels =
            channels.slice(std::exchange(first, first + piece.columns), piece.columns);
    }
    if (gains) weight.input_gains = kernels::converted(files->read(*gains), DType::fp32);
    return weight;
  };
}

}  // namespace mantissa
