#include "kernels/lean.h"

#include "kernels/cuda/combine.h"

namespace mantissa::cuda {
namespace {

using kernels::LeanArray;
using Form = LeanArray::Form;

struct Lean {
  Lean(const LeanArray& array, const Tensor& wide)
      : form(array.form),
        codes(array.codes.data<uint64_t>()),
        coarse(array.coarse),
        values(wide),
        elements(wide.elements()),
        lost_bits(kernels::lost_weight_bits(array.coarse.dtype())) {}

  Form form;
  uint64_t* codes;  // a pack's bytes in each
  Values coarse, values;
  int64_t elements;
  int lost_bits;
};

template <class CodeOf>
__device__ uint64_t bytes_of(const CodeOf& code_of) {
  uint64_t bytes = 0;
  unrolled([&](int i) { bytes |= uint64_t{static_cast<uint8_t>(code_of(i))} << (8 * i); });
  return bytes;
}

// No lane may return before the lanes of its group have found their amax with shuffles.
__global__ void encode_kernel(Lean lean) {
  const auto [first, count] = flat_place(lean.elements);
  Pack pack = lean.values.load(first, count);
  if (lean.form == Form::weights) {
    if (count == 0) return;
    const Pack coarse = lean.coarse.decode(lean.coarse.encode(pack));
    lean.coarse.store(first, count, pack);
    lean.codes[first / kPack] =
        bytes_of([&](int i) { return kernels::weight_code(pack[i], coarse[i], lean.lost_bits); });
    return;
  }
  if (lean.form == Form::square) unrolled([&](int i) { pack[i] = sqrtf(pack[i]); });
  const float amax = float_of(across_lanes(amax_bits(pack), Largest(), LeanArray::kGroup / kPack));
  if (count == 0) return;
  const float to_share = amax >= kernels::kSmallestLeanScale ? 1 / amax : 0;
  if (first % LeanArray::kGroup == 0)
    lean.coarse.store(first / LeanArray::kGroup, 1, {to_share > 0 ? amax : 0});
  lean.codes[first / kPack] = bytes_of([&](int i) {
    return lean.form == Form::square ? kernels::square_code(pack[i] * to_share)
                                     : kernels::moment_code(pack[i] * to_share);
  });
}

__global__ void decode_kernel(Lean lean) {
  const auto [first, count] = flat_place(lean.elements);
  if (count == 0) return;
  const uint64_t bytes = lean.codes[first / kPack];
  const auto code = [&](int i) { return static_cast<int8_t>(bytes >> (8 * i)); };
  if (lean.form == Form::weights) {
    const Pack coarse = lean.coarse.load(first, count);
    return lean.values.store(
        first, count, pack_of([&](int i) { return kernels::weight_of(code(i), coarse[i], lean.lost_bits); }));
  }
  const float scale = lean.coarse.at(first / LeanArray::kGroup);
  lean.values.store(first, count, pack_of([&](int i) {
                      return lean.form == Form::square
                                 ? kernels::square_of(static_cast<uint8_t>(code(i)), scale)
                                 : kernels::moment_of(code(i), scale);
                    }));
}

class LeanState final : public kernels::LeanKernels {
 public:
  void encode(const Tensor& values, const LeanArray& array) const override {
    launch(encode_kernel, flat_grid(values.elements()), Lean(array, values));
  }

  void decode(const LeanArray& array, const Tensor& values) const override {
    launch(decode_kernel, flat_grid(values.elements()), Lean(array, values));
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(LeanKernels, LeanState)
