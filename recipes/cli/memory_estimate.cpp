#include "recipes/cli/memory_estimate.h"

#include <algorithm>

#include "autograd/loss.h"

namespace mantissa::cli {
namespace {

constexpr double kFp32 = 4;
// Names, plans and tape entries, which count for a model that is very deep and narrow.
constexpr double kBookkeepingPerLayer = 16 << 10;

class Sizes {
 public:
  Sizes(const TransformerConfig& config, const Precision& precision, Device device)
      : config_(config),
        precision_(precision),
        device_(device),
        compute_(static_cast<double>(size_of(precision.compute))),
        width_(static_cast<double>(config.width)),
        hidden_(static_cast<double>(config.hidden_width())),
        qkv_(static_cast<double>(config.attention_heads().columns())),
        attended_(static_cast<double>(config.attention_heads().query_columns())),
        widest_((config.is_llama() ? 2 : 1) * hidden_) {}

  double weights(bool training) const {
    const OperandSpec& forward = precision_.recipe.forward.right;
    const OperandSpec& backward = precision_.recipe.input_gradient.right;
    const bool two_orientations = training && (forward.format != backward.format.transposed() ||
                                               (on_gpu() && backward.format.element.packed()));
    const double rounded = precision_.compute == DType::fp32 ? 0 : compute_;
    const double quantised = forward.format.element == element_of(precision_.compute) ? 0 : bytes_of(forward);
    const double each =
        (training ? 4 : 1) * kFp32 + rounded + quantised + (two_orientations ? bytes_of(backward) : 0);
    return config_.parameter_count() * each + layers() * kBookkeepingPerLayer;
  }

  // Each norm's input, each linear layer's packed input, and those of attention and the activation.
  double saved_per_token() const {
    const double packed = bytes_of(precision_.recipe.weight_gradient.right);
    // A GPU's attention keeps its result too, unless the next layer has saved it as it is.
    const double result = on_gpu() && packed != compute_ ? attended_ : 0;
    return layers() * (2 * width_ * kFp32 + (2 * width_ + attended_ + hidden_) * packed +
                       (qkv_ + widest_ + result) * compute_);
  }

  double passing_per_token() const {
    return 3 * width_ * kFp32 + (2 * width_ + qkv_ + widest_ + hidden_) * compute_;
  }

  double logits(double tokens, bool training) const {
    const auto vocab = static_cast<double>(config_.vocab);
    return std::min(tokens * vocab, std::max(static_cast<double>(Logits::chunk_on(device_)), vocab)) *
           (kFp32 + (training ? compute_ : 0));
  }

 private:
  bool on_gpu() const { return device_ == Device::cuda; }
  double layers() const { return static_cast<double>(config_.layers); }

  double bytes_of(const OperandSpec& operand) const {
    return operand.format.element.bits > 16 ? kFp32 : operand.format.bits_per_value(config_.width) / 8;
  }

  const TransformerConfig& config_;
  const Precision& precision_;
  Device device_;
  double compute_, width_, hidden_, qkv_, attended_, widest_;
};

}  // namespace

MemoryEstimate estimate_training(const TransformerConfig& config, const Precision& precision, double tokens,
                                 Device device) {
  const Sizes sizes(config, precision, device);
  return {sizes.weights(true),
          tokens * (sizes.saved_per_token() + sizes.passing_per_token()) + sizes.logits(tokens, true)};
}

MemoryEstimate estimate_evaluation(const TransformerConfig& config, const Precision& precision, double tokens,
                                   Device device) {
  const Sizes sizes(config, precision, device);
  return {sizes.weights(false), tokens * sizes.passing_per_token() + sizes.logits(tokens, false)};
}

}  // namespace mantissa::cli
