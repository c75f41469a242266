#pragma once

// Resolves the precision names that users give, which are presets or a config's own recipes.

#include "core/non_copyable.h"
#include "precision/precision.h"
#include "workflows/config.h"

namespace mantissa {

// While one exists, recipes can name these quantisers. A recipe that names any other is valid, so that its
// run can be read, but throws when it first rounds.
class NamedQuantizers : NonCopyable {
 public:
  explicit NamedQuantizers(std::vector<std::shared_ptr<const Quantizer>> quantizers);
  ~NamedQuantizers();

 private:
  std::vector<std::shared_ptr<const Quantizer>> outer_;
};

// Returns every recipe that the config defines. Throws if any is inconsistent, even an unused one.
std::vector<Precision> recipes_in(const TrainConfig& config);

// Finds the precision, and applies the config's `scale_rule`, `group_size`, `qat_start` and `exclude`.
Precision precision_named(std::string_view name, const TrainConfig& config);

// Returns the precisions that `precisions` lists. Throws if one is listed twice.
std::vector<Precision> precisions_listed(const TrainConfig& config);

}  // namespace mantissa
