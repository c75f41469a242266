#include "train/schedule.h"

#include <deque>
#include <set>

#include "core/check.h"
#include "parallel/stages.h"
#include "tests/support/expectations.h"

namespace mantissa::test {
namespace {

using Kind = PassAction::Kind;

void for_each_shape(const std::function<void(const PipelineShape&)>& check) {
  for (int64_t ranks = 2; ranks <= 5; ++ranks) {
    for (int64_t chunks = 1; chunks <= 3; ++chunks) {
      for (int64_t micro_batches = 1; micro_batches <= 3 * ranks; ++micro_batches) {
        SCOPED_TRACE(fmt::format("{} ranks, {} chunks, {} micro-batches", ranks, chunks, micro_batches));
        check({ranks, chunks, micro_batches});
      }
    }
  }
}

// Plays the ranks' ticks with no clock. A message passes only while both of its ranks are in the tick that
// posts it, and it must be the first that is left between them on both sides. Returns the actions that ran.
std::set<PassAction> played_without_buffers(const PipelineShape& shape) {
  std::vector<std::deque<Tick>> ticks;
  for (int64_t rank = 0; rank < shape.ranks; ++rank) {
    const std::vector<Tick> own = schedule_of(shape, rank);
    ticks.emplace_back(own.begin(), own.end());
  }
  const int64_t last = shape.ranks * shape.virtual_stages - 1;
  const auto sender_of = [&](const PassAction& to) {
    return (to.stage + (to.kind == Kind::forward ? -1 : 1)) % shape.ranks;
  };
  std::set<PassAction> done, arrived;
  for (bool moves = true; std::exchange(moves, false);) {
    for (int64_t rank = 0; rank < shape.ranks; ++rank) {
      if (ticks[rank].empty()) continue;
      Tick& tick = ticks[rank].front();
      std::set<int64_t> blocked;
      std::erase_if(tick.sends, [&](const PassAction& message) {
        const int64_t peer = message.stage % shape.ranks;
        std::vector<PassAction>& posted = ticks[peer].front().receives;
        const auto match = std::ranges::find(posted, rank, sender_of);
        if (match == posted.end()) blocked.insert(peer);
        if (blocked.contains(peer)) return false;
        EXPECT_TRUE(*match == message);
        EXPECT_TRUE(done.contains(
            {message.kind, message.micro_batch, message.stage + (message.kind == Kind::forward ? -1 : 1)}));
        arrived.insert(message);
        posted.erase(match);
        return moves = true;
      });
      if (!tick.sends.empty() || !tick.receives.empty()) continue;
      if (const auto action = tick.action) {
        EXPECT_TRUE(arrived.contains(*action) || action->stage == (action->kind == Kind::forward ? 0 : last));
        EXPECT_TRUE(action->kind == Kind::forward ||
                    done.contains({Kind::forward, action->micro_batch, action->stage}));
        done.insert(*action);
      }
      ticks[rank].pop_front();
      moves = true;
    }
  }
  return done;
}

TEST(Schedule, RunsEverythingWithoutBuffers) {
  for_each_shape([](PipelineShape shape) {
    const int64_t forwards = shape.ranks * shape.virtual_stages * shape.micro_batches;
    EXPECT_EQ(std::ssize(played_without_buffers(shape)), 2 * forwards);
    shape.has_backward = false;
    EXPECT_EQ(std::ssize(played_without_buffers(shape)), forwards);
  });
}

// Narayanan and others give the idle time as (p − 1) / (v·m) of the work.
TEST(Schedule, IdlesForThePublishedTime) {
  for_each_shape([](const PipelineShape& shape) {
    if (shape.virtual_stages > 1 && shape.micro_batches % shape.ranks != 0) return;
    EXPECT_EQ(schedule_of(shape, 0).back().time + 2,
              3 * (shape.virtual_stages * shape.micro_batches + shape.ranks - 1));
  });
}

TEST(Schedule, HoldsFewTapes) {
  for_each_shape([](const PipelineShape& shape) {
    for (int64_t rank = 0; rank < shape.ranks; ++rank) {
      int64_t held = 0, most = 0;
      for (const Tick& tick : schedule_of(shape, rank)) {
        if (tick.action) most = std::max(most, held += tick.action->kind == Kind::forward ? 1 : -1);
      }
      if (shape.virtual_stages == 1) {
        EXPECT_EQ(most, std::min(shape.ranks - rank, shape.micro_batches));
      }
      if (shape.micro_batches % shape.ranks == 0) {
        EXPECT_EQ(most, tapes_held(shape, rank));
      }
    }
  });
}

TEST(Stages, AreCutByCost) {
  using Starts = std::vector<size_t>;
  EXPECT_EQ(cut_by_cost(Doubles(8, 1), 4), Starts({0, 2, 4, 6, 8}));
  EXPECT_EQ(cut_by_cost(Doubles{1, 1, 1, 1, 1, 1, 1, 1, 0.1}, 4), Starts({0, 2, 4, 6, 9}));
  EXPECT_EQ(cut_by_cost(Doubles{1, 1, 1, 1, 1, 1, 2}, 2), Starts({0, 4, 7}));
  EXPECT_EQ(cut_by_cost(Doubles{1, 1, 1, 1, 9}, 3), Starts({0, 2, 4, 5}));
  EXPECT_EQ(cut_by_cost(Doubles{9, 1, 1}, 3), Starts({0, 1, 2, 3}));
  EXPECT_EQ(cut_by_cost(Doubles{0, 0, 0}, 3), Starts({0, 1, 2, 3}));
}

}  // namespace
}  // namespace mantissa::test
