#include "kernels/gemm.h"

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "core/cuda/library.h"
#include "core/gpu.h"
#include "core/gpu_defects.h"
#include "core/note.h"
#include "kernels/backend.h"
#include "kernels/cuda/cublaslt.h"
#include "kernels/cuda/decode.h"
#include "kernels/cuda/gemm_parts.h"
#include "kernels/cuda/gemm_route.h"
#include "kernels/cuda/implement.h"
#include "kernels/cuda/self_check.h"
#include "kernels/quantize.h"

namespace mantissa::cuda {
namespace {

using kernels::GeluEpilogue;
using kernels::GemmOptions;

// Tensor cores take packed operands only if their row counts are multiples of this.
int64_t row_multiple(GemmRoute route) { return takes_packed_codes(route) ? 32 : 1; }

// The padding of the result's columns, which are the right operand's rows and cuBLASLt's m.
int64_t column_multiple(GemmRoute route) {
  return route == GemmRoute::nvfp4 && has_defect(Defect::nvfp4_ragged_m) ? 64 : row_multiple(route);
}

cudaDataType_t type_of(DType dtype) {
  if (dtype == DType::fp32) return CUDA_R_32F;
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

DType dtype_of(GemmRoute route) {
  if (route == GemmRoute::bf16) return DType::bf16;
  return route == GemmRoute::fp16 ? DType::fp16 : DType::fp32;
}

ScaleLayout scale_layout_of(GemmRoute route, const QuantSpec& spec) {
  if (route == GemmRoute::fp8) return ScaleLayout::scalar;
  if (route == GemmRoute::fp8_rows) return ScaleLayout::per_row;
  if (route == GemmRoute::fp8_blocks)
    return spec.block.rows == 1 ? ScaleLayout::per_128 : ScaleLayout::per_128x128;
  return route == GemmRoute::mxfp8 ? ScaleLayout::e8m0_per_32 : ScaleLayout::e4m3_per_16;
}

struct Epilogue {
  LtEpilogue kind = LtEpilogue::none;
  Tensor gelu_input{}, column_sums{};
};

// One product on a given route. Keeps alive the temporary tensors that the cuBLASLt call points into.
class Multiplication {
 public:
  Multiplication(GemmRoute route, const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                 const GemmOptions& options)
      : route_(route), a_(a), b_(b), out_(out), options_(options) {}

  bool takes(const Epilogue& epilogue) const {
    if (takes_packed_codes(route_)) return false;
    if (epilogue.kind == LtEpilogue::left_sums)
      return a_.codes.dtype() == dtype_of(route_) && out_.dtype() == DType::fp32;
    return out_.dtype() == dtype_of(route_) && out_.columns() % 8 == 0 && is_aligned(out_) &&
           is_aligned(epilogue.gelu_input);
  }

  Refusal run(const Epilogue& epilogue = {}) {
    LtProduct product{.rows = round_up(out_.rows(), row_multiple(route_)),
                      .columns = round_up(out_.columns(), column_multiple(route_)),
                      .depth = options_.transpose_a ? a_.rows : a_.columns,
                      .tf32 = route_ == GemmRoute::tf32,
                      .fast_accumulation = options_.fast_accumulation && route_ == GemmRoute::fp8};
    const bool direct = product.rows == out_.rows() && product.columns == out_.columns() && can_write_out();
    const Tensor sums =
        direct ? out_ : Tensor::empty({product.rows, product.columns}, DType::fp32, Device::cuda);
    product.out = sums.data();
    product.out_type = type_of(sums.dtype());
    product.accumulate = direct && options_.accumulate;
    if (direct && options_.bias.defined()) {
      const Tensor& bias = options_.rounded_bias.defined() ? options_.rounded_bias : options_.bias;
      product.bias = aligned(kernels::converted(bias, out_.dtype())).data();
    }
    product.epilogue = epilogue.kind;
    product.gelu_input = epilogue.gelu_input.data();
    Tensor column_sums;
    if (epilogue.column_sums.defined()) {
      column_sums = kernels::empty_like(epilogue.column_sums, out_.dtype());
      product.bias = column_sums.data();
    }
    // Compute alpha and beta before launching the operands' kernels, because on Blackwell cuBLASLt may read
    // the two without waiting for the preceding kernel.
    if (route_ != GemmRoute::fp8 && (a_.tensor_scale.defined() || b_.tensor_scale.defined())) {
      product.factors =
          keep(alpha_and_beta(a_.tensor_scale, b_.tensor_scale, product.accumulate)).data<float>();
    }
    const bool packed = takes_packed_codes(route_);
    product.left = packed ? as_packed(a_, product.rows) : as_decoded(a_, !options_.transpose_a);
    product.right = packed ? as_packed(b_, product.columns) : as_decoded(b_, options_.transpose_b);
    if (packed) product.depth = product.left.stride;  // the rows' zero padding adds nothing to the sums

    Refusal refusal = cublaslt_multiply(product);
    if (!refusal && !direct) finish_product(sums, out_, options_);
    if (!refusal && column_sums.defined())
      kernels::binary(kernels::Binary::add, epilogue.column_sums, column_sums, epilogue.column_sums);
    return refusal;
  }

 private:
  static bool is_aligned(const Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
  }

  Tensor keep(const Tensor& tensor) { return kept_.emplace_back(tensor); }
  Tensor aligned(const Tensor& tensor) { return keep(is_aligned(tensor) ? tensor : tensor.clone()); }

  // Whether cuBLASLt can write `out` directly. With FP8 or FP4 operands and an FP32 result, it would want a
  // BF16 bias. A bias on an FP32 result of 16-bit operands is rare, and takes the same detour.
  bool can_write_out() const {
    if (!takes_packed_codes(route_) && out_.dtype() == dtype_of(route_)) return true;
    if (takes_packed_codes(route_) && !is_aligned(out_)) return false;
    return out_.dtype() == DType::fp32 ? !options_.bias.defined() : takes_packed_codes(route_);
  }

  LtOperand as_decoded(const QuantizedTensor& matrix, bool summed_last) {
    const DType dtype = dtype_of(route_);
    const bool packed = matrix.spec.element.packed();
    const Tensor values = keep(packed ? Tensor::empty({matrix.rows, matrix.columns}, dtype, Device::cuda)
                                      : kernels::converted(matrix.codes, dtype));
    if (packed) decode_packed(matrix, false, values);
    return {values.data(), type_of(dtype), matrix.columns, summed_last};
  }

  LtOperand as_packed(const QuantizedTensor& matrix, int64_t padded_rows) {
    Tensor codes = matrix.codes;
    if (matrix.rows != padded_rows) {
      codes = Tensor::zeros({padded_rows, codes.columns()}, DType::u8, Device::cuda);
      codes.slice(0, matrix.rows).copy_from(matrix.codes);
    }
    const ElementFormat& element = matrix.spec.element;
    const cudaDataType_t fp8 = element.exponent_bits == 4 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
    const ScaleLayout layout = scale_layout_of(route_, matrix.spec);
    return {.data = keep(codes).data(),
            .type = element.bits == 8 ? fp8 : CUDA_R_4F_E2M1,
            .stride = round_up(matrix.columns, QuantizedTensor::kRowPadding),
            .scales = route_ == GemmRoute::fp8 ? matrix.tensor_scale.data()
                                               : keep(arrange_scales(matrix, padded_rows, layout)).data(),
            .scale_layout = layout};
  }

  GemmRoute route_;
  const QuantizedTensor& a_;
  const QuantizedTensor& b_;
  const Tensor& out_;
  const GemmOptions& options_;
  std::vector<Tensor> kept_;
};

void multiply_plainly(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                      const GemmOptions& options) {
  finish_product(plain_product(kernels::dequantize(a), kernels::dequantize(b), options), out, options);
}

// A small self-check case with the real product's formats, layouts and options. It has two tiles of block
// scales along each axis.
struct Trial {
  static constexpr int64_t kRows = 32;
  static constexpr int64_t kColumns = 160;
  static constexpr int64_t kDepth = 192;

  Trial(const QuantSpec& a_spec, const QuantSpec& b_spec, DType out_dtype, GemmOptions real)
      : a(kernels::quantize(trial_values("a", real.transpose_a ? Shape{kDepth, kRows} : Shape{kRows, kDepth}),
                            a_spec)),
        b(kernels::quantize(
            trial_values("b", real.transpose_b ? Shape{kColumns, kDepth} : Shape{kDepth, kColumns}), b_spec)),
        options(std::move(real)),
        theirs(large(trial_values("earlier", {kRows, kColumns}, out_dtype))),
        ours(theirs.clone()) {
    if (options.bias.defined()) options.bias = large(trial_values("bias", {kColumns}));
    options.rounded_bias = {};
  }

  // Scales `x` up to the size of the products, so that the check notices if the term is left out.
  static Tensor large(const Tensor& x) {
    kernels::binary(kernels::Binary::multiply, x, Tensor::scalar(16, Device::cuda), x);
    return x;
  }

  QuantizedTensor a, b;
  GemmOptions options;
  Tensor theirs, ours;
};

Refusal check_path(GemmRoute route, const Trial& trial) {
  const auto& [a, b, options, theirs, ours] = trial;
  if (Refusal refusal = Multiplication(route, a, b, theirs, options).run()) return refusal;
  multiply_plainly(a, b, ours, options);
  require_agreement(describe_gemm_route(a.spec, b.spec, route), theirs, ours);
  return {};
}

class Gemm final : public kernels::GemmKernels {
 public:
  void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
            const GemmOptions& options) const override {
    if (options.is_row_product(a) && b.spec.element.packed())
      return multiply_rows(a.spec.element.packed() ? kernels::dequantize(a) : a.codes, b, options.bias, out);
    std::optional<GemmRoute> route =
        choose_gemm_route(a.spec, b.spec, gpu().capability, !options.transpose_a && options.transpose_b);
    const Refusal refusal = attempt(*route, a, b, out, options);
    if (!refusal) return;
    do {
      route = fallback_route(a.spec, b.spec, *route);
    } while (route && attempt(*route, a, b, out, options));
    if (!route) multiply_plainly(a, b, out, options);
    if (!noted_fallbacks_.insert(route).second) return;
    print_note(fmt::format("{}; such GEMMs take a slower route: {}", *refusal,
                           route ? describe_gemm_route(a.spec, b.spec, *route) : "FP32 on our plain kernel"));
  }

  void gemm_gelu(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                 const GemmOptions& options, const GeluEpilogue& gelu) const override {
    multiply(a, b, out, options,
             {gelu.backward ? LtEpilogue::gelu_derivative : LtEpilogue::gelu, gelu.input, gelu.column_sums});
  }

  void gemm_and_sum(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                    const GemmOptions& options, const Tensor& column_sums) const override {
    multiply(a, b, out, options, {.kind = LtEpilogue::left_sums, .column_sums = column_sums});
  }

  std::string path(const QuantSpec& a, const QuantSpec& b) const override {
    Library::cublaslt();  // load it here, so that a missing library is reported before a run starts
    return describe_gemm_route(a, b, choose_gemm_route(a, b, gpu().capability));
  }

 private:
  using Path = std::tuple<GemmRoute, int64_t, int, int, DType, LtEpilogue, std::array<bool, 8>>;

  static Path path_of(GemmRoute route, const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                      const GemmOptions& options, const Epilogue& epilogue = {}) {
    return {route,
            b.spec.block.rows,
            a.spec.element.exponent_bits,
            b.spec.element.exponent_bits,
            out.dtype(),
            epilogue.kind,
            {a.tensor_scale.defined(), b.tensor_scale.defined(), options.transpose_a, options.transpose_b,
             options.bias.defined(), options.accumulate, options.fast_accumulation,
             epilogue.column_sums.defined()}};
  }

  void multiply(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                const GemmOptions& options, const Epilogue& epilogue) const {
    const GemmRoute route =
        choose_gemm_route(a.spec, b.spec, gpu().capability, !options.transpose_a && options.transpose_b);
    if (Multiplication product(route, a, b, out, options); product.takes(epilogue)) {
      const Path path = path_of(route, a, b, out, options, epilogue);
      if (!checked_.contains(path))
        checked_.emplace(path, check_epilogue(route, {a.spec, b.spec, out.dtype(), options}, epilogue));
      const Refusal refusal = checked_.at(path) ? checked_.at(path) : product.run(epilogue);
      if (!refusal) return;
      if (!std::exchange(noted_epilogue_, true))
        print_note(*refusal + "; such epilogues take a slower pass of their own");
    }
    multiply_apart(a, b, out, options, epilogue);
  }

  void multiply_apart(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                      const GemmOptions& options, const Epilogue& epilogue) const {
    if (epilogue.kind == LtEpilogue::left_sums)
      return GemmKernels::gemm_and_sum(a, b, out, options, epilogue.column_sums);
    GemmKernels::gemm_gelu(
        a, b, out, options,
        {epilogue.gelu_input, epilogue.kind == LtEpilogue::gelu_derivative, epilogue.column_sums});
  }

  Refusal check_epilogue(GemmRoute route, const Trial& trial, const Epilogue& real) const {
    const int64_t sums = real.kind == LtEpilogue::left_sums ? Trial::kRows : Trial::kColumns;
    const auto epilogue = [&] {
      return Epilogue{
          real.kind,
          real.gelu_input.defined() ? trial_values("gelu", trial.ours.shape(), trial.ours.dtype()) : Tensor(),
          real.column_sums.defined() ? trial_values("sums", {sums}) : Tensor()};
    };
    const Epilogue theirs = epilogue();
    const Epilogue ours = epilogue();
    if (Refusal refusal = Multiplication(route, trial.a, trial.b, trial.theirs, trial.options).run(theirs))
      return refusal;
    multiply_apart(trial.a, trial.b, trial.ours, trial.options, ours);
    // An epilogue only saves time, so a wrong result refuses the epilogue instead of ending the run.
    for (const auto& [library, plain] : {std::pair(trial.theirs, trial.ours),
                                         {theirs.gelu_input, ours.gelu_input},
                                         {theirs.column_sums, ours.column_sums}}) {
      if (!plain.defined()) continue;
      if (Refusal wrong = disagreement("cuBLASLt's epilogue", library, plain)) return wrong;
    }
    return {};
  }

  // Self-checks each path on first use. If cuBLASLt refuses the check, the path cannot be verified, and so is
  // refused for every shape.
  Refusal attempt(GemmRoute route, const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                  const GemmOptions& options) const {
    const Path path = path_of(route, a, b, out, options);
    if (!checked_.contains(path))
      checked_.emplace(path, check_path(route, {a.spec, b.spec, out.dtype(), options}));
    if (const Refusal& refusal = checked_.at(path)) return refusal;
    return Multiplication(route, a, b, out, options).run();
  }

  mutable std::map<Path, Refusal> checked_;
  mutable std::set<std::optional<GemmRoute>> noted_fallbacks_;
  mutable bool noted_epilogue_ = false;
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(GemmKernels, Gemm)
