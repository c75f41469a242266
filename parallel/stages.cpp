#include "parallel/stages.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/check.h"

namespace mantissa {
namespace {

// For each number of leading layers, the fewest stages that hold them with none above `limit`. `sums` are the
// costs of those layers.
std::vector<size_t> fewest_stages(const std::vector<double>& sums, double limit) {
  std::vector<size_t> needed(sums.size());
  for (size_t end = 1, first = 0; end < sums.size(); ++end) {
    while (first + 1 < end && sums[end] - sums[first] > limit) ++first;
    needed[end] = needed[first] + 1;
  }
  return needed;
}

}  // namespace

std::vector<size_t> cut_by_cost(std::span<const double> costs, size_t stages) {
  std::vector<double> sums(costs.size() + 1);
  std::partial_sum(costs.begin(), costs.end(), sums.begin() + 1);
  double low = std::ranges::max(costs), limit = sums.back();
  for (int halving = 0; halving < 40; ++halving) {
    const double middle = (low + limit) / 2;
    (fewest_stages(sums, middle).back() <= stages ? limit : low) = middle;
  }
  limit *= 1 + 1e-9;  // so that rounding does not tell equal layers apart
  const std::vector<size_t> needed = fewest_stages(sums, limit);
  // From the last stage back. Earlier stages hold more micro-batches at once, so a tie leaves them the fewer
  // layers.
  std::vector<size_t> starts(stages + 1);
  starts[stages] = costs.size();
  for (size_t stage = stages - 1; stage > 0; --stage) {
    const size_t end = starts[stage + 1];
    const double even = sums[end] / static_cast<double>(stage + 1);
    const auto is_nearer = [&](size_t first) {
      return sums[end] - sums[first - 1] <= limit &&
             sums[end] - sums[first] + costs[first - 1] / 2 <= even * (1 + 1e-9);
    };
    size_t first = end - 1;
    while (first > stage && (needed[first] > stage || is_nearer(first))) --first;
    starts[stage] = first;
  }
  return starts;
}

Stages::Stages(Module& model, const Layout& layout) : ranks_(layout.pipeline_parallel) {
  if (ranks_ == 1) return;
  auto& pipelined = dynamic_cast<Pipelined&>(model);
  model_ = &pipelined;
  const std::vector<Pipelined::Layer> layers = pipelined.pipeline_layers();
  std::vector<double> costs;
  for (const auto& [modules, cost] : layers) {
    require(std::isfinite(cost) && cost >= 0, "the pipeline's layer {} has the cost {}", costs.size(), cost);
    double parameters = 0;
    for (const Module* module : modules) parameters += static_cast<double>(module->parameter_count());
    costs.push_back(cost > 0 ? cost : parameters);
  }
  starts_ = cut_by_cost(costs, layout.stages());
  for (int64_t stage = 0; stage < layout.stages(); ++stage) {
    for (size_t layer = starts_[stage]; layer < starts_[stage + 1]; ++layer) {
      for (const Module* module : layers[layer].modules) {
        for (const Parameter* parameter : module->parameters()) readers_[parameter].push_back(stage);
      }
    }
  }
  for (const Parameter* parameter : model.parameters())
    readers_.try_emplace(parameter, 1, layout.stages() - 1);
}

std::vector<int> Stages::ranks_of(const Parameter& parameter) const {
  if (model_ == nullptr) return {0};
  std::set<int> ranks;
  for (const int64_t stage : readers_.at(&parameter)) ranks.insert(static_cast<int>(stage % ranks_));
  return {ranks.begin(), ranks.end()};
}

bool Stages::is_first_reader(const Parameter& parameter, int64_t stage) const {
  return model_ == nullptr || std::ranges::none_of(readers_.at(&parameter), [&](int64_t reader) {
           return reader < stage && reader % ranks_ == stage % ranks_;
         });
}

}  // namespace mantissa
