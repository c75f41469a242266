#include "train/schedule.h"

#include <algorithm>
#include <deque>
#include <set>

#include "core/check.h"
#include "core/host_device.h"

namespace mantissa {
namespace {

using Kind = PassAction::Kind;

// How many forwards a rank runs before it starts to alternate.
int64_t warm_up_of(const PipelineShape& shape, int64_t rank) {
  const int64_t later_ranks = shape.ranks - rank - 1;
  return shape.virtual_stages == 1 ? later_ranks : 2 * later_ranks + (shape.virtual_stages - 1) * shape.ranks;
}

std::deque<PassAction> actions_of(const PipelineShape& shape, int64_t rank) {
  const auto [ranks, chunks, micro_batches, has_backward] = shape;
  // Groups of one micro-batch for each rank pass through the chunks in turn. The order is that for whole
  // groups, less the micro-batches that do not exist; with a short group in their place, it could deadlock.
  const int64_t total = round_up(micro_batches, ranks) * chunks;
  std::deque<PassAction> actions;
  const auto add = [&](Kind kind, int64_t index) {
    const int64_t group = shape.ranks * shape.virtual_stages, turn = index % group / shape.ranks;
    const int64_t chunk = kind == Kind::forward ? turn : shape.virtual_stages - 1 - turn;
    const int64_t micro_batch = index / group * shape.ranks + index % shape.ranks;
    if (micro_batch < shape.micro_batches) actions.push_back({kind, micro_batch, chunk * shape.ranks + rank});
  };
  const int64_t warm_up = std::min(warm_up_of(shape, rank), total);
  for (int64_t index = 0; index < total + warm_up; ++index) {
    if (index < total) add(Kind::forward, index);
    if (index >= warm_up && has_backward) add(Kind::backward, index - warm_up);
  }
  return actions;
}

class Simulation {
 public:
  Simulation(const PipelineShape& shape, int64_t rank) : shape_(shape), own_(rank) {
    for (int64_t each = 0; each < shape.ranks; ++each) ranks_.push_back({actions_of(shape, each)});
  }

  std::vector<Tick> run() {
    for (int64_t time = 0;
         !std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.waiting.empty(); }); ++time) {
      Tick tick{time};
      deliver(tick);
      start_actions(tick);
      require(std::ranges::any_of(ranks_, [&](const Rank& rank) { return rank.busy_until > time; }),
              "the pipeline's schedule is stuck");
      if (tick.action || !tick.sends.empty() || !tick.receives.empty()) ticks_.push_back(std::move(tick));
    }
    return std::move(ticks_);
  }

 private:
  struct Rank {
    std::deque<PassAction> waiting;
    int64_t busy_until = 0;
    std::vector<PassAction> outbox{};
    std::set<PassAction> inbox{};
  };

  int64_t last_stage() const { return shape_.ranks * shape_.virtual_stages - 1; }

  // A message travels as soon as both of its ranks are between actions.
  void deliver(Tick& tick) {
    for (int64_t from = 0; from < shape_.ranks; ++from) {
      if (ranks_[from].busy_until > tick.time) continue;
      std::erase_if(ranks_[from].outbox, [&](const PassAction& message) {
        const int64_t to = message.stage % shape_.ranks;
        if (ranks_[to].busy_until > tick.time) return false;
        ranks_[to].inbox.insert(message);
        if (from == own_) tick.sends.push_back(message);
        if (to == own_) tick.receives.push_back(message);
        return true;
      });
    }
  }

  void start_actions(Tick& tick) {
    for (Rank& rank : ranks_) {
      if (rank.busy_until > tick.time || rank.waiting.empty()) continue;
      const PassAction next = rank.waiting.front();
      const bool is_forward = next.kind == Kind::forward;
      if (next.stage != (is_forward ? 0 : last_stage()) && rank.inbox.erase(next) == 0) continue;
      rank.waiting.pop_front();
      rank.busy_until = tick.time + (is_forward ? 1 : 2);
      if (next.stage != (is_forward ? last_stage() : 0))
        rank.outbox.push_back({next.kind, next.micro_batch, next.stage + (is_forward ? 1 : -1)});
      if (&rank == &ranks_[own_]) tick.action = next;
    }
  }

  PipelineShape shape_;
  int64_t own_;
  std::vector<Rank> ranks_;
  std::vector<Tick> ticks_;
};

}  // namespace

int64_t tapes_held(const PipelineShape& shape, int64_t rank) {
  const int64_t most = warm_up_of(shape, rank) + 1;
  return std::min(most, std::min(shape.micro_batches, most) * shape.virtual_stages);
}

std::vector<Tick> schedule_of(const PipelineShape& shape, int64_t rank) {
  return Simulation(shape, rank).run();
}

}  // namespace mantissa
