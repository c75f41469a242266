#include "kernels/hadamard.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/hadamard.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/staged_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

class Rotation final : public kernels::HadamardKernels {
 public:
  void rotate(const Tensor& x, int axis, const kernels::Hadamard& matrix, const Tensor& out) const override {
    const TileRotation rotation(matrix, axis);
    StagedTile::for_each(x, {}, rotation, [&](StagedTile tile) {
      tile.load_from(x, rotation, scratch(tile.elements())[0]);
      for (int64_t row = 0; row < tile.rows; ++row) {
        std::copy_n(tile.values + row * tile.stride, tile.columns,
                    out.data<float>() + (tile.first_row + row) * x.columns() + tile.first_column);
      }
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(HadamardKernels, Rotation)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(HadamardKernels)
#endif
