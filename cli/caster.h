#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/quantized_tensor.h"

namespace mantissa::cli {

// The flags of `cast` that say how it rounds.
struct CastSettings {
  std::string format;
  std::string scale_rule;
  std::string rounding = "nearest";
  std::optional<int64_t> group_size, seed;
};

class Caster {
 public:
  explicit Caster(const CastSettings& settings);

  // One for each setting that has no effect.
  const std::vector<std::string>& notes() const { return notes_; }
  bool has_scales() const;
  // `name` seeds stochastic rounding.
  QuantizedTensor operator()(const Tensor& values, std::string_view name) const;

 private:
  QuantSpec spec_;
  Rounding rounding_;
  uint64_t seed_;
  std::vector<std::string> notes_;
};

}  // namespace mantissa::cli
