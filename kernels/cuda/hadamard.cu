#include "kernels/hadamard.h"

#include "kernels/cuda/combine.h"

namespace mantissa::cuda {
namespace {

using kernels::Hadamard;

__device__ void draw_signs(Hadamard& matrix) {
  if (matrix.drawn_from.step_on_device != nullptr) matrix.negated = matrix.drawn_from.current().block(0);
}

__device__ float factor_at(const Hadamard& matrix, float norm, int index) {
  return matrix.is_negated(index & (matrix.size - 1)) ? -norm : norm;
}

// The butterfly stages within one thread. Every index is a constant, so the values stay in registers.
template <int Stride = 1, size_t Count>
__device__ __forceinline__ void butterflies(std::array<float, Count>& values, int size) {
  if constexpr (Stride < Count) {
    if (Stride >= size) return;
    unrolled<Count / 2>([&](int pair) {
      const int low = pair + (pair & -Stride);
      const float sum = values[low] + values[low + Stride];
      values[low + Stride] = values[low] - values[low + Stride];
      values[low] = sum;
    });
    butterflies<2 * Stride>(values, size);
  }
}

// No lane may return early, because the lanes of a Hadamard group exchange values with shuffles.
__global__ void along_rows_kernel(MatrixGrid grid, Values x, Hadamard matrix, float norm, Values out) {
  draw_signs(matrix);
  const Place place = grid.place();
  const int64_t first = place.row * grid.columns + place.column;
  const Pack original = x.load(first, place.count);
  Pack pack = pack_of([&](int i) { return original[i] * factor_at(matrix, norm, lane() * kPack + i); });
  butterflies(pack, matrix.size);
  for (int mask = 1; mask * kPack < matrix.size; mask *= 2) {
    unrolled(
        [&](int i) { pack[i] = from_lane_xor(pack[i], mask) + ((lane() & mask) != 0 ? -pack[i] : pack[i]); });
  }
  const int rotated = count_from(place.column, grid.columns & -int64_t{matrix.size});
  out.store(first, place.count, pack_of([&](int i) { return i < rotated ? pack[i] : original[i]; }));
}

// Each thread transforms one column of one group of rows. `Most` bounds the group's size, and so the
// registers.
template <int Most>
__global__ void down_columns_kernel(Values x, int64_t rows, int64_t columns, Hadamard matrix, float norm,
                                    float* out) {
  draw_signs(matrix);
  const int64_t top = thread_number() / columns * matrix.size;
  const int64_t first = top * columns + thread_number() % columns;
  const int64_t count = smaller<int64_t>(rows - top, matrix.size);
  std::array<float, Most> values;
  unrolled<Most>([&](int i) { values[i] = i < count ? x.at(first + i * columns) : 0; });
  if (count == matrix.size) {
    unrolled<Most>([&](int i) { values[i] *= factor_at(matrix, norm, i); });
    butterflies(values, matrix.size);
  }
  unrolled<Most>([&](int i) {
    if (i < count) out[first + i * columns] = values[i];
  });
}

class Rotation final : public kernels::HadamardKernels {
 public:
  void rotate(const Tensor& x, int axis, const Hadamard& matrix, const Tensor& out) const override {
    if (axis == 1) {
      const MatrixGrid grid(x.rows(), x.columns());
      return launch(along_rows_kernel, grid, grid, x, matrix, matrix.norm(), out);
    }
    const int64_t threads = ceil_div(x.rows(), matrix.size) * x.columns();
    launch(matrix.size <= 32 ? down_columns_kernel<32> : down_columns_kernel<Hadamard::kMaxSize>,
           {ceil_div(threads, kThreads)}, x, x.rows(), x.columns(), matrix, matrix.norm(), out.data<float>());
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(HadamardKernels, Rotation)
