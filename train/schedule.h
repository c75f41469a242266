#pragma once

// The order of a step's work on one rank.

#include <cstdint>
#include <optional>
#include <vector>

namespace mantissa {

// One micro-batch's forward or backward through one stage.
struct PassAction {
  enum class Kind : uint8_t { forward, backward };

  Kind kind;
  int64_t micro_batch;
  int64_t stage = 0;

  auto operator<=>(const PassAction&) const = default;
};

// A rank first posts all of a tick's messages together, and then runs its action. A message is named by the
// action that needs it.
struct Tick {
  int64_t time;  // in the simulation, where a forward takes 1 and a backward 2
  std::vector<PassAction> sends{}, receives{};
  std::optional<PassAction> action{};
};

struct PipelineShape {
  int64_t ranks = 1, virtual_stages = 1, micro_batches = 1;
  bool has_backward = true;

  auto operator<=>(const PipelineShape&) const = default;
};

// The most micro-batches, each in one of its stages, whose activations the rank holds at once.
int64_t tapes_held(const PipelineShape& shape, int64_t rank);

// The 1F1B schedule, interleaved if there are virtual stages (Narayanan and others, 2021). A single rank
// finishes each micro-batch before it starts the next.
//
// Every rank simulates the whole pipeline, and so both ends give a message the same time. Ranks post their
// messages in the order of those times, which cannot deadlock even if every send waits for its receive.
std::vector<Tick> schedule_of(const PipelineShape& shape, int64_t rank);

}  // namespace mantissa
