// Measures each memory-bound kernel's bandwidth, from the bytes that it must read and write, and compares it
// with a plain copy on the same device.

#include <algorithm>
#include <chrono>
#include <functional>

#include "core/check.h"
#include "kernels/attention.h"
#include "kernels/layout.h"
#include "kernels/norm.h"
#include "kernels/optimizer.h"
#include "kernels/quantize.h"
#include "kernels/random.h"
#include "kernels/reduce.h"
#include "kernels/softmax.h"
#include "kernels/specialised.h"
#include "parallel/world.h"

namespace mantissa {
namespace {

using Work = std::function<void()>;

class Table {
 public:
  Table(Device device, int64_t rows) : device_(device), rows_(rows), from_(random(4096)), to_(random(4096)) {
    fmt::print("| Kernel | GB/s | Of a copy's | Over its generic twin |\n|---|---|---|---|\n");
  }

  int64_t rows() const { return rows_; }

  Tensor random(int64_t columns, DType dtype = DType::fp32) const { return random({rows_, columns}, dtype); }
  Tensor random(const Shape& shape, DType dtype = DType::fp32) const {
    const Tensor tensor = Tensor::empty(shape, DType::fp32, device_);
    kernels::fill_normal(tensor, 1, {});
    return kernels::converted(tensor, dtype);
  }
  Tensor zeros(const Shape& shape, DType dtype = DType::fp32) const {
    return Tensor::zeros(shape, dtype, device_);
  }

  // Times the copy, the kernel and its generic twin (the unspecialised version) in turn, and reports each
  // one's best round.
  void add(std::string_view name, double bytes, const Work& work) const {
    double own = 0;
    double copy = 0;
    double twin = 0;
    for (int round = 0; round < 4; ++round) {
      copy =
          std::max(copy, 2 * static_cast<double>(from_.bytes()) / seconds_of([&] { to_.copy_from(from_); }));
      const int64_t before = kernels::specialised_launches();
      own = std::max(own, bytes / seconds_of(work));
      if (kernels::specialised_launches() == before) continue;
      const kernels::GenericKernels generic;
      twin = std::max(twin, bytes / seconds_of(work));
    }
    fmt::print("| {} | {:.0f} | {:.0f}% | {} |\n", name, own / 1e9, 100 * own / copy,
               twin > 0 ? fmt::format("{:.2f}", own / twin) : "");
    std::fflush(stdout);
  }

 private:
  double seconds_of(const Work& work) const {
    constexpr int kRepeats = 10;
    synchronize(device_);
    const auto start = std::chrono::steady_clock::now();
    for (int repeat = 0; repeat < kRepeats; ++repeat) work();
    synchronize(device_);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / kRepeats;
  }

  Device device_;
  int64_t rows_;
  Tensor from_, to_;
};

double times(double factor, const Tensor& x) { return factor * static_cast<double>(x.elements()); }

void add_norms(const Table& table, int64_t width) {
  const Tensor stream = table.random(width);
  const Tensor branch = table.random(width, DType::bf16);
  const kernels::NormWeights weights{table.random(Shape{width}), table.random(Shape{width})};
  table.add(fmt::format("add and norm, width {}", width), times(12, stream),
            [&] { kernels::norm(stream, branch, weights, DType::bf16); });
  const kernels::NormOutputs out = kernels::norm(stream, branch, weights, DType::bf16);
  const kernels::NormGradients gradients{
      branch, stream, table.random(width), out.normed, table.zeros({width}), table.zeros({width})};
  table.add(fmt::format("norm backward, width {}", width), times(16, stream),
            [&] { kernels::norm_backward(out.input, out.statistics, weights, gradients); });
  const Tensor narrow = table.random(width, DType::bf16);
  table.add(fmt::format("add and norm on a BF16 stream, width {}", width), times(8, narrow),
            [&] { kernels::norm(narrow, branch, weights, DType::bf16, DType::bf16); });
  const kernels::NormGradients on_narrow{branch, narrow,         table.random(width, DType::bf16),
                                         {},     gradients.gain, gradients.bias};
  table.add(fmt::format("norm backward on a BF16 stream, width {}", width), times(8, narrow),
            [&] { kernels::norm_backward(out.normed, out.statistics, weights, on_narrow); });
}

void add_activations(const Table& table) {
  const Tensor x = table.random(3072, DType::bf16);
  const Tensor gradient = table.random(3072, DType::bf16);
  const Tensor half = table.random(1536, DType::bf16);
  table.add("GELU", times(4, x), [&] { kernels::unary(kernels::Unary::gelu_tanh, x); });
  table.add("GELU backward", times(6, x),
            [&] { kernels::unary_backward(kernels::Unary::gelu_tanh, x, gradient); });
  table.add("SwiGLU", times(3, x), [&] { kernels::glu(kernels::Unary::silu, x); });
  table.add("SwiGLU backward", times(5, x), [&] { kernels::glu_backward(kernels::Unary::silu, x, half); });
  const Tensor bias_gradient = table.zeros({3072});
  table.add("bias gradient", times(2, x), [&] { kernels::add_rows_to(x, bias_gradient); });
  const Tensor cos_sin = table.random({32, 128});
  table.add("RoPE", times(4, x), [&] {
    kernels::rotate(x.reshape({table.rows() / 32, 32, 3072}), {16, 4, 128}, cos_sin, false);
  });
}

void add_quantizers(const Table& table) {
  const Tensor x = table.random(4096, DType::bf16);
  QuantSpec delayed = format_named("e4m3");
  delayed.tensor_scale = TensorScale::delayed;
  const kernels::QuantizeRequest fp8{delayed,
                                     {.non_finite = table.zeros({1}, DType::int32),
                                      .multiplier = Tensor::scalar(64, x.device()),
                                      .observed_amax = table.zeros({1}, DType::int32)}};
  table.add("FP8, both orientations", times(4, x), [&] { kernels::quantize_both({x}, &fp8, &fp8); });
  table.add("SwiGLU to FP8, both orientations", times(3, x), [&] {
    kernels::quantize_both({x, {.gated = true}}, &fp8, &fp8);
  });
  const Tensor gradient = table.random(2048, DType::bf16);
  kernels::QuantizeRequest e5m2 = fp8;
  e5m2.spec.element = format_named("e5m2").element;
  table.add("SwiGLU backward to FP8, both orientations", times(5, x), [&] {
    kernels::quantize_both({x, {.gated = true}, gradient}, &e5m2, &e5m2);
  });
  const Tensor bytes = kernels::quantize(x, fp8.spec, fp8.options).codes;
  table.add("byte transpose", times(2, x), [&] { kernels::transpose(bytes, 0, 1); });
  const kernels::QuantizeRequest nvfp4{format_named("nvfp4"), fp8.options};
  const kernels::QuantizeRequest nvfp4_down{nvfp4.spec.transposed(), fp8.options};
  table.add("nvfp4, both orientations", times(2 + 4.5 / 4, x),
            [&] { kernels::quantize_both({x}, &nvfp4, &nvfp4_down); });
  for (const auto& [name, bits] : {std::pair{"mxfp8-e4m3", 8.25}, {"mxfp6-e3m2", 6.25}, {"mxfp4", 4.25}}) {
    const kernels::QuantizeRequest across{format_named(name)};
    const kernels::QuantizeRequest down{across.spec.transposed()};
    table.add(fmt::format("{}, both orientations", name), times(2 + bits / 4, x),
              [&] { kernels::quantize_both({x}, &across, &down); });
    const QuantizedTensor codes = kernels::quantize(x, across.spec);
    table.add(fmt::format("{} to BF16", name), times(2 + bits / 8, x),
              [&] { kernels::dequantize(codes, DType::bf16); });
  }
}

void add_loss(const Table& table, int64_t vocabulary) {
  const Shape shape{table.rows() / 8, vocabulary};
  const Tensor logits = table.random(shape);
  const kernels::CrossEntropyArguments arguments{logits,
                                                 table.zeros({shape[0]}, DType::int32),
                                                 -1,
                                                 table.zeros({shape[0], 2}),
                                                 table.zeros(shape, DType::bf16),
                                                 Tensor::scalar(1, logits.device())};
  table.add(fmt::format("cross-entropy with its gradient, {} classes", vocabulary), times(6, logits),
            [&] { kernels::cross_entropy(arguments); });
  kernels::CrossEntropyArguments in_place = arguments;
  in_place.logits = in_place.gradient;
  table.add("the same in place, from BF16 logits", times(4, logits),
            [&] { kernels::cross_entropy(in_place); });
}

void add_optimizer(const Table& table) {
  const Shape shape{table.rows() * 4096};
  const Tensor state = Tensor::empty({sizeof(kernels::StepState)}, DType::u8);
  *state.data<kernels::StepState>() = {.gradient_factor = 1, .inputs = {.lr = 1e-3}};
  const kernels::AdamWBuffers buffers{table.random(shape),
                                      table.random(shape),
                                      table.zeros(shape),
                                      table.zeros(shape),
                                      table.zeros(shape, DType::bf16),
                                      table.zeros({shape[0] / kernels::AdamWBuffers::kGranule}, DType::u8)};
  const Tensor corrections = Tensor::from_floats({2}, {1, 1}).to(buffers.masters.device());
  table.add("gradient norm", times(4, buffers.gradients),
            [&] { kernels::sum_of_squares(buffers.gradients); });
  table.add("AdamW with the BF16 copy", times(30, buffers.masters),
            [&, on_device = state.to(buffers.masters.device())] {
              kernels::adamw(buffers, {0.9, 0.99, 1e-8, 0.1}, corrections, on_device);
            });
}

}  // namespace
}  // namespace mantissa

int main(int argc, char** argv) try {
  using namespace mantissa;
  const bool tiny = argc == 2 && std::string_view(argv[1]) == "--tiny";
  require(argc == 1 || tiny, "usage: mantissa_bandwidth [--tiny]");
  const Table table(World().choose_device(), tiny ? 32 : 32768);  // far more than any cache holds
  add_norms(table, 768);
  add_norms(table, 1536);
  add_norms(table, 4096);
  add_activations(table);
  add_quantizers(table);
  add_loss(table, 50304);
  add_loss(table, 151936);
  add_optimizer(table);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
