#include "analysis/estimates/layout_search.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "analysis/estimates/memory.h"
#include "parallel/model_shards.h"

namespace mantissa::estimates {
namespace {

// A more complex layout must cut the step time to this fraction, because the estimate is no more accurate.
constexpr double kWorthwhile = 0.98;

// Beyond these, stages are too short to hide their messages.
constexpr int64_t kMostVirtualStages = 8;

std::vector<int64_t> divisors_of(int64_t number, int64_t most) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

// Replaces each layout by the variants that `vary` adds.
void expand(std::vector<Layout>& layouts, FunctionRef<void(Layout, std::vector<Layout>&)> vary) {
  for (const Layout& layout : std::exchange(layouts, {})) vary(layout, layouts);
}

int complexity_of(const Layout& layout) {
  const auto one_if = [](bool is_used) { return is_used ? 1 : 0; };
  return one_if(layout.pipeline_parallel > 1) + one_if(layout.virtual_stages > 1) +
         one_if(layout.context_parallel > 1) + one_if(layout.expert_parallel > 1) +
         one_if(layout.sequence_parallel);
}

// Lists the candidate layouts, simplest first.
std::vector<Layout> layouts_for(const Workload& work) {
  const Layout::Model model = sizes_of(work.model);
  const int64_t ranks = work.ranks;
  std::vector<Layout> layouts{{.gradient_wire = work.layout.gradient_wire},
                              {.recompute = true, .gradient_wire = work.layout.gradient_wire}};
  expand(layouts, [&](Layout layout, std::vector<Layout>& more) {
    for (const int64_t parts : divisors_of(std::gcd(ranks, model.key_heads), kGpusPerNode)) {
      layout.tensor_parallel = parts;
      more.push_back(layout);
      if (parts > 1 && work.model.vocab >= parts) more.emplace_back(layout).sequence_parallel = true;
    }
  });
  expand(layouts, [&](Layout layout, std::vector<Layout>& more) {
    for (const int64_t stages :
         divisors_of(ranks / layout.tensor_parallel, std::min(model.layers, TransformerConfig::kMaxLayers))) {
      layout.pipeline_parallel = stages;
      const int64_t most = stages == 1 ? 1 : std::min(kMostVirtualStages, model.layers / stages);
      for (layout.virtual_stages = 1; layout.virtual_stages <= most; ++layout.virtual_stages)
        more.push_back(layout);
    }
  });
  expand(layouts, [&](Layout layout, std::vector<Layout>& more) {
    const int64_t rest = layout.gradient_ranks(ranks), keys = model.key_heads / layout.tensor_parallel;
    for (const int64_t parts :
         divisors_of(std::gcd(rest, model.query_heads / layout.tensor_parallel), work.context)) {
      layout.context_parallel = parts;
      if (keys % parts != 0 && parts % keys != 0) continue;
      for (const int64_t experts :
           divisors_of(std::gcd(rest, model.experts), std::max<int64_t>(model.experts, 1)))
        more.emplace_back(layout).expert_parallel = experts;
    }
  });
  expand(layouts, [&](Layout layout, std::vector<Layout>& more) {
    more.push_back(layout);
    const int64_t rest = layout.gradient_ranks(ranks);
    // With the other axes in use, only a node is tried as a smaller group, which keeps the search short.
    std::vector<int64_t> groups =
        complexity_of(layout) == 0 ? divisors_of(rest, rest)
                                   : std::vector{std::gcd(rest, kGpusPerNode / layout.tensor_parallel), rest};
    groups.erase(std::unique(groups.begin(), groups.end()), groups.end());
    for (const Shard stage : {Shard::optimizer, Shard::gradients, Shard::full}) {
      layout.shard = stage;
      for (auto group = groups.rbegin(); group != groups.rend() && *group > 1; ++group)
        more.emplace_back(layout).shard_group = *group == rest ? 0 : *group;
    }
  });
  std::ranges::stable_sort(layouts, {}, complexity_of);
  return layouts;
}

// Sets `work.micro_batch` to the largest size that fits in memory. Returns false if no size fits.
bool fit_micro_batch(Workload& work, const GpuSheet& gpu) {
  work.micro_batch = 0;
  if (fits(work, gpu)) return true;
  int64_t fitting = 0;
  for (int64_t too_large = work.share(); too_large - fitting > 1;) {
    work.micro_batch = fitting + (too_large - fitting) / 2;
    (fits(work, gpu) ? fitting : too_large) = work.micro_batch;
  }
  work.micro_batch = fitting;
  if (fitting > 0) work.micro_batch = work.pass();
  return fitting > 0;
}

}  // namespace

bool fits(const Workload& work, const GpuSheet& gpu) {
  return training_memory(work, Device::cuda, 1, gpu.capability).total() <=
         kUsableShare * gpu.usable_gib * 0x1p30;
}

std::optional<Workload> cheapest_layout(const Workload& given, const GpuSheet& gpu) {
  const GpuSheet rates = gpu.sustained();
  Workload work = given;
  std::optional<Workload> best;
  double to_beat = INFINITY;
  const auto is_faster = [&] { return step_time(work, rates).total() < kWorthwhile * to_beat; };
  const auto take = [&] {
    best = work;
    to_beat = step_time(work, rates).total();
  };
  for (const Layout& layout : layouts_for(work)) {
    work.layout = layout;
    work.micro_batch = 0;
    // Larger micro-batches are faster, except that they lengthen a pipeline's bubble.
    if (layout.pipeline_parallel == 1) {
      if (is_faster() && fit_micro_batch(work, gpu) && is_faster()) take();
      continue;
    }
    for (work.micro_batch = 1; fits(work, gpu); work.micro_batch *= 2) {
      if (is_faster()) take();
      if (work.passes() <= layout.pipeline_parallel) break;
    }
  }
  return fits(given, gpu) && step_time(given, rates).total() < to_beat ? given : best;
}

}  // namespace mantissa::estimates
