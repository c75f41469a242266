#include "kernels/layout.h"

#include "kernels/cuda/launch.h"

namespace mantissa::cuda {
namespace {

using kernels::Strided;

// In bytes. A thread moves one unit: an element, or 16 bytes where both sides are contiguous and aligned.
struct Move {
  struct Axis {
    int64_t size, from_stride, to_stride;
  };

  std::array<Axis, Shape::kMaxRank> axes;  // innermost first
  int rank;
  int64_t units;
  const std::byte* from;
  std::byte* to;
};

template <class Unit>
__global__ void copy_kernel(const __grid_constant__ Move move) {
  int64_t rest = thread_number();
  if (rest >= move.units) return;
  const std::byte* from = move.from;
  std::byte* to = move.to;
  for (int axis = 0; axis < move.rank; rest /= move.axes[axis++].size) {
    const int64_t index = rest % move.axes[axis].size;
    from += index * move.axes[axis].from_stride;
    to += index * move.axes[axis].to_stride;
  }
  *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
}

bool moves_in_vectors(const Move& move, int64_t element) {
  if (move.rank == 0 || move.axes[0].from_stride != element || move.axes[0].to_stride != element)
    return false;
  uintptr_t offsets = reinterpret_cast<uintptr_t>(move.from) | reinterpret_cast<uintptr_t>(move.to) |
                      move.axes[0].size * element;
  for (int axis = 1; axis < move.rank; ++axis)
    offsets |= move.axes[axis].from_stride | move.axes[axis].to_stride;
  return offsets % sizeof(uint4) == 0;
}

class Layout final : public kernels::LayoutKernels {
 public:
  void copy(const Shape& box, const Strided& from, const Strided& to) const override {
    const int64_t element = size_of(from.tensor.dtype());
    Move move{.rank = box.rank(),
              .units = box.elements(),
              .from = from.tensor.data() + from.offset * element,
              .to = to.tensor.data() + to.offset * element};
    for (int axis = 0; axis < box.rank(); ++axis) {
      move.axes[box.rank() - 1 - axis] = {box[axis], from.strides[axis] * element,
                                          to.strides[axis] * element};
    }
    auto* kernel =
        element == 4 ? copy_kernel<uint32_t> : (element == 2 ? copy_kernel<uint16_t> : copy_kernel<uint8_t>);
    if (constexpr int64_t kVector = sizeof(uint4); moves_in_vectors(move, element)) {
      move.axes[0] = {move.axes[0].size * element / kVector, kVector, kVector};
      move.units = move.units * element / kVector;
      kernel = copy_kernel<uint4>;
    }
    launch(kernel, {ceil_div(move.units, kThreads)}, move);
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(LayoutKernels, Layout)
