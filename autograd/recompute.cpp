// The first run of a recomputed function leaves its nodes on the tape, so gradients are summed in the same
// order as without recomputation. But it drops their backward functions and the tensors that those hold. The
// second run only supplies the backward functions.
#include "autograd/recompute.h"

#include <algorithm>
#include <utility>

#include "autograd/forward_context.h"
#include "autograd/node.h"
#include "core/check.h"

namespace mantissa {
namespace {

class Forgetting : NonCopyable {
 public:
  explicit Forgetting(Recording& tape) : tape_(tape) { tape.mode = Recording::Mode::forgetting; }
  ~Forgetting() { tape_.mode = Recording::Mode::plain; }

 private:
  Recording& tape_;
};

struct Replay {
  void operator()(std::span<Node> tape) const {
    ForwardContext context = current_context();
    context.random.noisy_ops = noisy_ops;
    const ContextScope same_masks(context);
    const Autocast same_dtype(autocast);
    const WithGrad inside_backward;
    const Tape second_tape;
    Recording& second = *open_recording();
    second.mode = Recording::Mode::replaying;
    stretch();
    const std::span<Node> first = tape.subspan(first_node);
    require(std::ranges::equal(first, second.nodes,
                               [](const Node& a, const Node& b) {
                                 return a.op.name == b.op.name && a.op.parameter == b.op.parameter;
                               }),
            "a recomputable function ran other ops the second time; it must depend only on what it captures "
            "by value");
    for (size_t i = 0; i < first.size(); ++i) first[i].backward = std::move(second.nodes[i].backward);
  }

  std::function<void()> stretch;
  size_t first_node;
  int64_t noisy_ops = current_context().random.noisy_ops;
  DType autocast = autocast_dtype();
};

}  // namespace

void run_recomputable(const std::function<void()>& now, std::function<void()> again) {
  ++current_context().recomputable_stretches;
  if (!current_context().recomputes || !is_recording() || open_recording()->mode != Recording::Mode::plain)
    return now();
  Recording& tape = *open_recording();
  Replay replay{std::move(again), tape.nodes.size()};
  const Forgetting forgetting(tape);
  now();
  tape.nodes.emplace_back().restore = std::move(replay);
}

}  // namespace mantissa
