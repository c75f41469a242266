// Times the CPU kernels on the shapes of the small and medium models. `--avx2` disables AVX-512.

#include <benchmark/benchmark.h>
#include <hwy/targets.h>

#include <functional>

#include "core/check.h"
#include "kernels/attention.h"
#include "kernels/cpu/gemm_route.h"
#include "kernels/cpu/integer_gemm.h"
#include "kernels/cpu/onednn_gemm.h"
#include "kernels/cpu/team.h"
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/norm.h"
#include "kernels/optimizer.h"
#include "kernels/quantize.h"
#include "kernels/random.h"

namespace mantissa {
namespace {

using Work = std::function<void()>;

struct Size {
  const char* name;
  int64_t batch, context, heads, width;

  int64_t tokens() const { return batch * context; }
};

Tensor random(const Shape& shape, DType dtype = DType::fp32) {
  const Tensor tensor = Tensor::empty(shape);
  kernels::fill_normal(tensor, 1, {});
  return kernels::converted(tensor, dtype);
}

// `prepare` makes the operands, and returns the work to be timed.
void add(const std::string& name, const char* unit, int64_t amount, const std::function<Work()>& prepare) {
  const auto run = [=](benchmark::State& state) {
    const Work work = prepare();
    cpu::with_team([&] {
      while (state.KeepRunning()) work();
    });
    state.counters[unit] = {static_cast<double>(amount), benchmark::Counter::kIsIterationInvariantRate};
  };
  benchmark::RegisterBenchmark(name.c_str(), run)->UseRealTime()->Unit(benchmark::kMicrosecond);
}

// Adds the three GEMMs of the MLP's first layer: forward, input gradient and weight gradient.
void add_gemms(const Size& size, const char* format, const char* route_name, cpu::GemmRoute route) {
  const int64_t tokens = size.tokens();
  const int64_t in = size.width;
  const int64_t out = 4 * in;
  const auto one = [&](const char* gemm, Shape a, Shape b, Shape product,
                       const kernels::GemmOptions& options) {
    add(fmt::format("gemm/{}/{}/{}/{}", size.name, format, gemm, route_name), "FLOP", 2 * tokens * in * out,
        [=] {
          cpu::force_gemm_route(route);
          const QuantSpec spec = format_named(format);
          return [options, result = Tensor::zeros(product),
                  left = kernels::quantize(random(a), options.transpose_a ? spec.transposed() : spec),
                  right = kernels::quantize(random(b), options.transpose_b ? spec : spec.transposed())] {
            kernels::gemm(left, right, result, options);
          };
        });
  };
  one("forward", {tokens, in}, {out, in}, {tokens, out}, {.transpose_b = true});
  one("input_gradient", {tokens, out}, {out, in}, {tokens, in}, {});
  one("weight_gradient", {tokens, out}, {tokens, in}, {out, in}, {.transpose_a = true, .accumulate = true});
}

void add_quantizers(const Size& size) {
  const Shape shape{size.tokens(), 4 * size.width};
  for (const char* format : {"fp8", "mxfp8-e4m3", "mxfp6-e3m2", "mxfp4", "nvfp4", "int4"}) {
    for (const bool down : {false, true}) {
      const QuantSpec spec = down ? format_named(format).transposed() : format_named(format);
      const std::string name = fmt::format("{}/{}/{}", size.name, format, down ? "columns" : "rows");
      add("quantize/" + name, "values", shape.elements(),
          [=] { return [spec, x = random(shape, DType::bf16)] { kernels::quantize(x, spec); }; });
      add("dequantize/" + name, "values", shape.elements(), [=] {
        return [codes = kernels::quantize(random(shape), spec)] { kernels::dequantize(codes, DType::bf16); };
      });
    }
  }
}

void add_layers(const Size& size) {
  const kernels::AttentionSpec spec{{size.heads, size.heads, size.width / size.heads}};
  const Shape qkv{size.batch, size.context, 3 * size.width};
  const int64_t causal_flop = 2 * size.tokens() * size.context * size.width;
  add(fmt::format("attention/{}/forward", size.name), "FLOP", causal_flop,
      [=] { return [spec, x = random(qkv)] { kernels::attention(x, spec); }; });
  add(fmt::format("attention/{}/backward", size.name), "FLOP", causal_flop * 5 / 2, [=] {
    const Tensor x = random(qkv);
    return [spec, x, out = kernels::attention(x, spec)] {
      kernels::attention_backward(x, out, out.values, spec);
    };
  });
  const Shape wide{size.tokens(), 4 * size.width};
  add(fmt::format("gelu/{}", size.name), "values", wide.elements(),
      [=] { return [x = random(wide)] { kernels::unary(kernels::Unary::gelu_tanh, x); }; });
  const Shape stream{size.tokens(), size.width};
  add(fmt::format("add_and_norm/{}", size.name), "values", stream.elements(), [=] {
    return [x = random(stream), gain = random({size.width})] {
      kernels::norm(x, x, {gain, gain}, DType::fp32);
    };
  });
}

void add_adamw() {
  constexpr int64_t kWeights = 1 << 23;
  add("adamw", "values", kWeights, [] {
    const Tensor state = Tensor::empty({sizeof(kernels::StepState)}, DType::u8);
    *state.data<kernels::StepState>() = {.gradient_factor = 1, .inputs = {.lr = 1e-3}};
    const kernels::AdamWBuffers buffers{
        random({kWeights}),
        random({kWeights}),
        Tensor::zeros({kWeights}),
        Tensor::zeros({kWeights}),
        {},
        Tensor::zeros({kWeights / kernels::AdamWBuffers::kGranule}, DType::u8)};
    const Tensor corrections = Tensor::from_floats({2}, {1, 1});
    return [=] { kernels::adamw(buffers, {0.9, 0.99, 1e-8, 0.1}, corrections, state); };
  });
}

}  // namespace
}  // namespace mantissa

int main(int argc, char** argv) try {
  using namespace mantissa;
  benchmark::Initialize(&argc, argv);
  if (argc == 2 && std::string_view(argv[1]) == "--avx2") {
    hwy::DisableTargets(HWY_AVX3);
  } else if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 1;
  }
  for (const Size& size : {Size{"small", 12, 64, 4, 128}, Size{"medium", 8, 256, 6, 384}}) {
    for (const char* format : {"fp32", "bf16", "mxfp6-e3m2"}) {
      add_gemms(size, format, "own_fp32", cpu::GemmRoute::own_fp32);
      add_gemms(size, format, "onednn_fp32", cpu::GemmRoute::onednn_fp32);
      if (format != std::string_view("fp32") && cpu::bf16_instructions())
        add_gemms(size, format, "onednn_bf16", cpu::GemmRoute::onednn_bf16);
    }
    for (const char* format : {"mxfp4", "nvfp4"}) {
      add_gemms(size, format, "own_fp32", cpu::GemmRoute::own_fp32);
      if (cpu::has_byte_products()) add_gemms(size, format, "own_integers", cpu::GemmRoute::own_integers);
    }
    add_quantizers(size);
    add_layers(size);
  }
  add_adamw();
  benchmark::RunSpecifiedBenchmarks();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
