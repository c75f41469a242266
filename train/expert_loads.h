#pragma once

#include <functional>
#include <map>

#include "autograd/parameter.h"
#include "core/communicator.h"
#include "train/step_report.h"

namespace mantissa {

// Counts the tokens that each expert of a model gets in a step.
class ExpertLoads : NonCopyable {
 public:
  explicit ExpertLoads(const std::vector<Parameter*>& parameters);

  bool has_experts() const { return !first_of_.empty(); }
  void clear() const { counts_.zero(); }
  // Sums the ranks' counts on their hosts, which already have them. All ranks must call it.
  std::vector<ExpertLoad> over(const Communicator& ranks) const;

  // For `Hooks::routed`.
  const std::function<void(const Parameter&, const Tensor&)> count;

 private:
  std::vector<const Parameter*> routers_;
  std::map<const Parameter*, int64_t> first_of_;
  Tensor counts_;
};

}  // namespace mantissa
