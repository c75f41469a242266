#include "models/rope_table.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check.h"

namespace mantissa {
namespace {

using Kind = RopeScaling::Kind;

// The share of a frequency that Llama 3 keeps unscaled. It is linear in the number of turns.
double kept_by_llama3(double frequency, const RopeScaling& scaling) {
  const double turns = static_cast<double>(scaling.original_context) * frequency / (2 * std::numbers::pi);
  return (turns - scaling.low_frequency_factor) /
         (scaling.high_frequency_factor - scaling.low_frequency_factor);
}

// YaRN's share is linear in the pair's index instead (Peng and others, 2023).
double kept_by_yarn(double pair, double channels, double theta, const RopeScaling& scaling) {
  const auto pair_with = [&](double turns) {
    return channels *
           std::log(static_cast<double>(scaling.original_context) / (2 * std::numbers::pi * turns)) /
           (2 * std::log(theta));
  };
  const double fast = pair_with(scaling.high_frequency_factor),
               slow = pair_with(scaling.low_frequency_factor);
  const double first = std::max(scaling.truncates ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.truncates ? std::ceil(slow) : slow, channels - 1);
  return 1 - (pair - first) / (last != first ? last - first : 0.001);
}

}  // namespace

RopeVariant rope_variant_for(const TransformerConfig& config, int64_t length) {
  const auto& scaling = config.rope_scaling;
  return scaling && scaling->kind == Kind::longrope && length > scaling->original_context
             ? RopeVariant::extended
             : RopeVariant::usual;
}

void validate_rope(const TransformerConfig& config) {
  const int64_t size = config.attention_heads().size;
  require(size % 2 == 0, "RoPE needs an even head size, but `width` {} over `heads` {} gives {}",
          config.width, config.heads, size);
  require(config.rotary_share > 0 && config.rotary_share <= 1 && rotated_channels(config) > 0 &&
              rotated_channels(config) % 2 == 0,
          "partial_rotary_factor {} must leave an even number of a head's {} channels", config.rotary_share,
          size);
  require(std::isfinite(config.rope_theta) && config.rope_theta > 0, "rope_theta must be above 0, not {}",
          config.rope_theta);
  if (!config.rope_scaling) return;
  const RopeScaling& scaling = *config.rope_scaling;
  require(scaling.factor > 0 && scaling.low_frequency_factor > 0 && scaling.original_context > 0 &&
              scaling.attention_factor > 0 && std::isfinite(scaling.attention_factor) &&
              scaling.high_frequency_factor > scaling.low_frequency_factor,
          "rope_scaling needs positive numbers, a high_freq_factor above low_freq_factor, and a beta_fast "
          "above beta_slow");
  for (const std::vector<double>* factors : {&scaling.short_factors, &scaling.long_factors}) {
    require(scaling.kind != Kind::longrope ||
                (std::ssize(*factors) == rotated_channels(config) / 2 && std::ranges::min(*factors) > 0),
            "longrope's short_factor and long_factor each need {} positive numbers",
            rotated_channels(config) / 2);
  }
}

int64_t rotated_channels(const TransformerConfig& config) {
  return static_cast<int64_t>(static_cast<double>(config.attention_heads().size) * config.rotary_share);
}

std::vector<double> rope_frequencies(const TransformerConfig& config, RopeVariant variant) {
  std::vector<double> frequencies(rotated_channels(config) / 2);
  const auto pairs = static_cast<double>(frequencies.size());
  const double theta = variant == RopeVariant::sliding ? config.sliding_rope_theta : config.rope_theta;
  for (size_t index = 0; index < frequencies.size(); ++index) {
    const auto pair = static_cast<double>(index);
    double& frequency = frequencies[index] = std::pow(theta, -pair / pairs);
    if (!config.rope_scaling || variant == RopeVariant::sliding) continue;
    const RopeScaling& scaling = *config.rope_scaling;
    if (scaling.kind == Kind::longrope) {
      frequency /= (variant == RopeVariant::extended ? scaling.long_factors : scaling.short_factors)[index];
      continue;
    }
    double kept = 0;
    if (scaling.kind == Kind::llama3) kept = std::clamp(kept_by_llama3(frequency, scaling), 0.0, 1.0);
    if (scaling.kind == Kind::yarn)
      kept = std::clamp(kept_by_yarn(pair, 2 * pairs, theta, scaling), 0.0, 1.0);
    frequency *= kept + (1 - kept) / scaling.factor;
  }
  return frequencies;
}

Tensor rope_table(const TransformerConfig& config, int64_t positions, RopeVariant variant) {
  const std::vector<double> frequencies = rope_frequencies(config, variant);
  const int64_t pairs = std::ssize(frequencies), size = 2 * pairs;
  const double gain =
      config.rope_scaling && variant != RopeVariant::sliding ? config.rope_scaling->attention_factor : 1;
  Tensor table = Tensor::empty({positions, size});
  const std::span<float> cos_sin = table.floats();
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(position) * frequencies[pair];
      cos_sin[position * size + pair] = static_cast<float>(gain * std::cos(angle));
      cos_sin[position * size + pairs + pair] = static_cast<float>(gain * std::sin(angle));
    }
  }
  return table;
}

}  // namespace mantissa
