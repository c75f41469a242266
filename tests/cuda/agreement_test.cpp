// Compares the results of the CUDA backend with those of the CPU backend.
#include <cmath>

#include "core/gpu.h"
#include "kernels/attention.h"
#include "kernels/cuda/cudnn_plan.h"
#include "kernels/gemm.h"
#include "kernels/layout.h"
#include "kernels/quantize.h"
#include "precision/precision.h"
#include "tests/support/expectations.h"

namespace mantissa::test {
namespace {

using kernels::QuantizeRequest;

testing::AssertionResult same_codes(const QuantizedTensor& gpu, const QuantizedTensor& cpu) {
  if (!same_bits(gpu.codes, cpu.codes)) return testing::AssertionFailure() << "the codes differ";
  for (const auto scales : {&QuantizedTensor::block_scales, &QuantizedTensor::tensor_scale}) {
    if ((cpu.*scales).defined() && !same_bits(gpu.*scales, cpu.*scales))
      return testing::AssertionFailure() << "the scales differ";
  }
  return testing::AssertionSuccess();
}

TEST(BothBackends, GiveTheSameCodesAndScales) {
  const Noise noise{RandomStream::named(2, "noise"), int64_t{1} << 33};
  for (const auto& [name, spec] : known_formats()) {
    for (const Rounding rounding : {Rounding::nearest_even, Rounding::stochastic}) {
      for (const DType dtype : {DType::fp32, DType::bf16}) {
        const Tensor x = random_tensor({67, 150}, 1, dtype, 3);
        const kernels::QuantizeOptions options{rounding, noise};
        for (const QuantSpec& blocks : {spec, spec.transposed()}) {
          EXPECT_TRUE(same_codes(kernels::quantize(x, blocks, options),
                                 kernels::quantize(x.to(Device::cpu), blocks, options)))
              << name << " from " << name_of(dtype) << ", rounding " << static_cast<int>(rounding);
        }
      }
    }
  }
}

TEST(BothBackends, RoundAFusedActivationAndItsTransposeAlike) {
  for (const char* name : {"fp8", "mxfp8-e4m3", "mxfp6-e3m2", "mxfp4", "nvfp4", "int4"}) {
    for (const kernels::Activation& activation : {kernels::Activation{},
                                                  {kernels::Unary::gelu_tanh},
                                                  {.gated = true},
                                                  {kernels::Unary::gelu_tanh, true}}) {
      const kernels::Activated x{random_tensor({70, 2 * 77}, 1, DType::bf16, 2), activation};
      const Tensor value = x.value().to(Device::cpu);
      const kernels::QuantizeOptions options{Rounding::stochastic, {RandomStream::named(2, "noise"), 5}};
      const QuantizeRequest across{format_named(name), options};
      const QuantizeRequest down{across.spec.transposed(), options};
      const auto [rowwise, columnwise] = kernels::quantize_both(x, &across, &down);
      EXPECT_TRUE(same_codes(rowwise, kernels::quantize(value, across.spec, options))) << name;
      const Tensor decoded = kernels::dequantize(columnwise.matrix);
      EXPECT_TRUE(same_bits(columnwise.transposed ? kernels::transpose(decoded, 0, 1) : decoded,
                            kernels::dequantize(kernels::quantize(value, down.spec, options))))
          << name;
    }
  }
}

TEST(Routes, SixteenBitAttentionGoesToCudnn) {
  const auto path = [](DType dtype, int64_t head_size, bool causal = true) {
    return kernels::attention_path({2, 33}, dtype, {{4, 2, head_size}, causal}, Device::cuda);
  };
  EXPECT_EQ(path(DType::bf16, 64), "cuDNN");
  EXPECT_EQ(path(DType::fp16, 128, false), "cuDNN");
  EXPECT_TRUE(mentions(path(DType::fp32, 64), {"our kernel"}));
  EXPECT_TRUE(mentions(path(DType::bf16, 6), {"our kernel", "head size"}));
}

TEST(Cudnn, BackwardInPiecesGivesWhatOneCallDoes) {
  const Heads heads{4, 2, 16};
  const Tensor qkv = random_tensor({4, 24, heads.columns()}, 1, DType::bf16);
  const Tensor gradient = random_tensor({4, 24, heads.query_columns()}, 2, DType::bf16);
  const auto kept = kernels::attention(qkv, {heads});
  const Doubles whole = doubles(kernels::attention_backward(qkv, kept, gradient, {heads}));
  const cuda::AttentionCase c{4, 24, 4, 2, 16, DType::bf16, true, true};
  const cuda::CudnnTarget target{cuda::gpu().capability};
  for (const int64_t limit : {cuda::plan_attention(c, target).workspace_bytes - 1, int64_t{0}}) {
    const cuda::CudnnGraph plan = cuda::plan_attention(c, target, limit);
    EXPECT_EQ(plan.piece.size(), limit > 0 ? 4 : 1);
    const Tensor out = zeros(qkv.shape(), DType::bf16);
    plan.run({qkv.data(), kept.values.data(), kept.log_weights.data(), gradient.data(), out.data()});
    EXPECT_TRUE(close(out, whole, tolerance_of(DType::bf16))) << limit;
  }
}

TEST(Routes, GemmsAreNativeWhereTheGpuHasTheFormat) {
  const int capability = cuda::gpu().capability;
  const auto path = [](const char* format) {
    return kernels::gemm_path(format_named(format), format_named(format), Device::cuda);
  };
  const std::string decoded = "decoded to BF16 on cuBLASLt (tensor cores)";
  EXPECT_EQ(path("fp32"), "FP32 on cuBLASLt");
  EXPECT_EQ(path("tf32"), "TF32 on cuBLASLt (tensor cores)");
  EXPECT_EQ(path("fp16"), "FP16 on cuBLASLt (tensor cores)");
  EXPECT_EQ(path("fp8"), capability >= 89 ? "FP8 on cuBLASLt (tensor cores)" : decoded);
  EXPECT_EQ(path("mxfp8-e4m3"), capability >= 100 ? "MXFP8 on cuBLASLt (tensor cores)" : decoded);
  EXPECT_EQ(path("nvfp4"), capability >= 100 ? "NVFP4 on cuBLASLt (tensor cores)" : decoded);
  EXPECT_EQ(path("mxfp6-e3m2"), decoded);
  const auto forward = [](const char* preset) {
    const GemmSpec gemm = Precision(preset).recipe.forward;
    return kernels::gemm_path(gemm.left.format, gemm.right.format, Device::cuda);
  };
  EXPECT_EQ(forward("nvfp4"), path("nvfp4"));
  EXPECT_EQ(forward("fp8-rowwise"),
            capability == 90 ? "FP8 with row scales on cuBLASLt (tensor cores)" : path("mxfp8-e4m3"));
  EXPECT_EQ(forward("fp8-block"),
            capability == 90 ? "FP8 with block scales on cuBLASLt (tensor cores)" : path("mxfp8-e4m3"));
}

}  // namespace
}  // namespace mantissa::test
