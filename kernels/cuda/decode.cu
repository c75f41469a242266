#include "kernels/cuda/decode.h"

#include "kernels/cuda/encoder.h"
#include "kernels/cuda/packed_matrix.h"

namespace mantissa::cuda {
namespace {

__global__ void decode_kernel(MatrixGrid grid, const __grid_constant__ PackedMatrix matrix, Values out) {
  const int bits = matrix.spec.element.bits;
  const Place place = grid.place();
  const uint64_t stream = place.count > 0 ? load_codes(matrix.codes_at(place.row, place.column), bits) : 0;
  auto& value_of_code = shared<std::array<float, kThreads>>();
  if (threadIdx.x < 1U << bits) value_of_code[threadIdx.x] = decode(matrix.spec.element, threadIdx.x);
  __syncthreads();
  if (place.count == 0) return;

  Pack pack = pack_of([&](int i) { return value_of_code[stream >> (i * bits) & ((1U << bits) - 1)]; });
  if (matrix.block_scales != nullptr) {
    const auto scale_of = [&](int i) {
      return read_block_scale(matrix.spec.block_scale, matrix.block_scales,
                              matrix.block_at(place.row, place.column + i));
    };
    const float first = scale_of(0);
    const bool alike = matrix.packs_lie_in_one_block();
    unrolled([&](int i) { pack[i] *= alike || i >= place.count ? first : scale_of(i); });
  }
  if (matrix.tensor_scale != nullptr)
    unrolled([&, scale = *matrix.tensor_scale](int i) { pack[i] *= scale; });
  out.store(place.row * grid.columns + place.column, place.count, pack);
}

}  // namespace

void decode_packed(const QuantizedTensor& matrix, bool with_tensor_scale, const Tensor& out) {
  PackedMatrix packed(matrix);
  if (!with_tensor_scale) packed.tensor_scale = nullptr;
  const MatrixGrid grid(matrix.rows, matrix.columns);
  launch(decode_kernel, grid, grid, packed, out);
}

}  // namespace mantissa::cuda
