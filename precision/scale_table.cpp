#include "precision/scale_table.h"

#include "core/scale_rules.h"
#include "kernels/elementwise.h"

namespace mantissa {

ScaleTable::ScaleTable(const std::vector<Entry>& entries, Device device, const DelayedScaling& scaling)
    : signals_(Tensor::zeros({1 + std::ssize(entries)}, DType::int32, device)) {
  const int64_t count = std::ssize(entries);
  std::vector<float> targets;
  std::vector<int32_t> is_gradient;
  for (const Entry& entry : entries) {
    names_.push_back(entry.name);
    targets.push_back(tensor_target(entry.format) * power_of_two(-scaling.margin));
    is_gradient.push_back(entry.is_gradient ? 1 : 0);
  }
  const int64_t steps = scaling.rule == DelayedScaling::Rule::most_recent ? 1 : scaling.history;
  scales_ = {.observed = signals_.slice(1, count),
             .history = Tensor::zeros({count, steps}, DType::fp32, device),
             .targets = Tensor::from_floats({count}, targets).to(device),
             .is_gradient = Tensor::from_ints({count}, is_gradient).to(device),
             .multipliers = Tensor::from_floats({count}, std::vector<float>(count, 1)).to(device)};
}

Tensor ScaleTable::multiplier(int64_t entry) const {
  return commits_ == 0 ? Tensor() : scales_.multipliers.slice(entry, 1);
}

void ScaleTable::commit(const Tensor& loss_scales, const Tensor& held) {
  kernels::commit_scales(scales_, commits_++ % scales_.history.columns(), loss_scales, held);
}

void ScaleTable::reset() {
  commits_ = 0;
  scales_.history.zero();
  kernels::fill(scales_.multipliers, 1);
}

}  // namespace mantissa
