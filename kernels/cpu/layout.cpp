#include "kernels/layout.h"

#include <algorithm>

#include "kernels/cpu/team.h"

namespace mantissa::cpu {
namespace {

using kernels::Strided;

template <class Element>
void copy_rows(const Shape& box, const Strided& from, const Strided& to) {
  const int last_axis = std::max(box.rank() - 1, 0);
  const int64_t length = box.rank() == 0 ? 1 : box[last_axis];
  const int64_t from_step = from.strides[last_axis];
  const int64_t to_step = to.strides[last_axis];
  parallel_ranges(box.product(0, last_axis), rows_per_task(length), [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const Element* source = from.tensor.data<Element>() + from.offset;
      Element* destination = to.tensor.data<Element>() + to.offset;
      int64_t rest = row;
      for (int axis = last_axis - 1; axis >= 0; rest /= box[axis--]) {
        source += rest % box[axis] * from.strides[axis];
        destination += rest % box[axis] * to.strides[axis];
      }
      if (from_step == 1 && to_step == 1) {
        std::copy_n(source, length, destination);
      } else {
        for (int64_t i = 0; i < length; ++i) destination[i * to_step] = source[i * from_step];
      }
    }
  });
}

class Layout final : public kernels::LayoutKernels {
 public:
  void copy(const Shape& box, const Strided& from, const Strided& to) const override {
    switch (size_of(from.tensor.dtype())) {
      case 1: return copy_rows<uint8_t>(box, from, to);
      case 2: return copy_rows<uint16_t>(box, from, to);
      default: return copy_rows<uint32_t>(box, from, to);
    }
  }
};

}  // namespace
}  // namespace mantissa::cpu

const mantissa::kernels::LayoutKernels& mantissa::kernels::LayoutKernels::cpu() {
  static const mantissa::cpu::Layout kInstance;
  return kInstance;
}
