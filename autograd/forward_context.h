#pragma once

#include <functional>
#include <string>

#include "autograd/token_share.h"
#include "core/non_copyable.h"
#include "core/philox.h"
#include "core/tensor.h"

namespace mantissa {

class LinearObserver;
class Parameter;
class PrecisionPlan;
struct Op;
struct StageCall;

// Everything that seeds an op's random numbers. The draws do not depend on how the batch is split over ranks
// and micro-batches.
struct RandomState {
  Noise noise(std::string_view name) const {
    return {RandomStream::named(seed, name, step), 0, step_on_device};
  }
  // Noise for a tensor whose leading axis is the samples. Each element draws by its index in the global
  // batch.
  Noise noise_for(const Shape& shape, std::string_view name) const;

  uint64_t seed = 1;
  int64_t step = 0;
  const uint64_t* step_on_device = nullptr;  // a copy of `step` that a CUDA graph can read on each replay
  // The range of the global batch that this micro-batch holds.
  int64_t first_sample = 0;
  int64_t samples = 1;
  int64_t context_rank = 0;  // ranks with other tokens of the same samples must round with other draws
  int64_t noisy_ops = 0;     // counts the ops so far that have no name for their noise, such as dropout
};

struct PrecisionState {
  PrecisionPlan* plan = nullptr;  // without a plan, GEMMs only round to the autocast dtype
  // Whether operands add their amax to the history of delayed scales. Only training sets it.
  bool records_amax = false;
  // Scales each tensor by its current amax, for when delayed scales have no history yet.
  bool use_current_scales = false;
  // Makes each token's result independent of the other tokens in the pass, as serving needs.
  bool batch_invariant = false;
};

// Optional ways to look inside forward and backward. None of them changes a result.
struct Hooks {
  void inspect(const Tensor& tensor, std::string_view relation, const Op& op) const;
  void show_activation(const Parameter& weight, const Tensor& values) const;

  LinearObserver* observer = nullptr;
  // If set, `inspect` writes here which tensor was the first to hold a NaN or an infinity. Checking every
  // tensor is slow.
  std::string* first_non_finite = nullptr;
  // If set, each layer of experts passes it the experts that its tokens chose, as int32 [tokens, active] on
  // the CPU. Recomputation does not call it again.
  const std::function<void(const Parameter& router, const Tensor& choices)>* routed = nullptr;
};

// What the ops of one micro-batch's forward and backward need to know about the step around them. It is
// thread-local, because users call `model(x)` with no further arguments.
struct ForwardContext {
  RandomState random{};
  PrecisionState precision{};
  Hooks hooks{};
  float z_loss = 0;  // as in `EngineOptions`
  bool recomputes = false;
  int64_t recomputable_stretches = 0;  // counts the calls of `recomputable` so far
  // The scalar that backward will start from, times `EngineOptions::balance_loss`. If it is undefined,
  // routers get no gradient from that loss.
  Tensor balance_seed{};
  TokenShare tokens{};         // set while a language model's layers run
  StageCall* stage = nullptr;  // set in the forward of a pipeline's stage
};

// This thread's context. Outside any `ContextScope`, it is a default one that lasts as long as the thread.
ForwardContext& current_context();

class ContextScope : NonCopyable {
 public:
  explicit ContextScope(const ForwardContext& context);
  ~ContextScope();

 private:
  ForwardContext outer_;
};

bool all_finite(const Tensor& tensor);

}  // namespace mantissa
