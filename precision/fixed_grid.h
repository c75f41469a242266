#pragma once

#include "core/quantized_tensor.h"

namespace mantissa {

// The scales and zero points of a packed matrix, to which other values can be rounded. Scales that follow
// each block's amax would move away from those that a method such as GPTQ fitted its codes to.
class FixedGrid {
 public:
  // Takes all but the codes from `matrix`, which must be on the CPU.
  explicit FixedGrid(QuantizedTensor matrix);

  // A matrix on the CPU that has no codes.
  const QuantizedTensor& scales() const { return scales_; }

  // Whether `format` has the same elements and the same kind of block scale. Its blocks may differ.
  bool suits(const QuantSpec& format) const;

  // Rounds FP32 values, on any device, to the nearest point. `non_finite` is as in `QuantizeOptions`.
  QuantizedTensor round(const Tensor& values, const Tensor& non_finite = {}) const;

 private:
  // Dequantising `steps` gives each element's scale, and `offsets`, if defined, its zero point.
  struct Placed {
    QuantizedTensor scales, steps, offsets;
  };

  const Placed& placed_on(Device device) const;

  QuantizedTensor scales_;
  mutable Placed placed_;
};

}  // namespace mantissa
