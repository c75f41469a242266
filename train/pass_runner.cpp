#include "train/pass_runner.h"

#include <algorithm>
#include <utility>

#include "autograd/node.h"
#include "core/check.h"
#include "nn/stage_call.h"
#include "train/stage_links.h"

namespace mantissa {
namespace {

using Kind = PassAction::Kind;

// While this lives, ops can gather sharded weights.
class Gathering : NonCopyable {
 public:
  Gathering(WeightGathers& weights, int64_t kind) : weights_(weights) { weights.begin_pass(kind); }
  ~Gathering() { weights_.end_pass(); }

 private:
  WeightGathers& weights_;
};

// A micro-batch in one stage, from its forward to its backward.
struct Pass {
  void run(FunctionRef<void()> ops) const {
    const Autocast autocast(context.precision.plan->precision().compute);
    const ContextScope scope(context);
    ops();
  }

  ForwardContext context;
  Tensor seed;
  std::optional<Tape> tape;
  std::optional<Loss> loss;  // in the last stage
  // In any other stage: a scalar that stands for the results, and whose backward gives them `gradients`.
  Var results;
  std::vector<Var> gradients;
  std::vector<std::shared_ptr<GradientSlot>> inputs;  // those whose gradients the stage before needs
};

// One run of a schedule.
class Passes {
 public:
  Passes(ModelShards& shards, const PassRunner::Job& job, bool follows_scripts)
      : shards_(shards),
        job_(job),
        follows_scripts_(follows_scripts),
        links_(shards.mesh.group(MeshAxis::pipeline), shards.device) {}

  void run(const Tick& tick) {
    links_.exchange(tick);
    if (!tick.action) return;
    const PassAction& action = *tick.action;
    // Without a pipeline, backward follows forward at once, and prefetching runs on from one to the other.
    if (!gathering_) {
      if (follows_scripts_) shards_.collectives.begin_pass(trains());
      gathering_.emplace(shards_.weights,
                         3 * action.stage + (trains() ? 1 : 0) + (action.kind == Kind::backward ? 1 : 0));
    }
    Pass& pass = open_[{action.micro_batch, action.stage}];
    action.kind == Kind::forward ? forward(pass, action) : backward(pass, action);
    const bool is_over = action.kind == Kind::backward || !trains();
    if (is_over) open_.erase({action.micro_batch, action.stage});
    if (is_over || layout_.pipeline_parallel > 1) gathering_.reset();
  }

 private:
  bool trains() const { return job_.seed.defined(); }

  void forward(Pass& pass, const PassAction& action) {
    pass.context = job_.parts.placed(job_.context, action.micro_batch);
    pass.context.random.context_rank = shards_.mesh.group(MeshAxis::context).rank();
    pass.seed = job_.seed;
    if (job_.parts.is_filler(action.micro_batch)) {
      if (trains()) pass.seed = Tensor::zeros({}, DType::fp32, shards_.device);
      pass.context.balance_seed = pass.context.balance_seed.defined() ? pass.seed : Tensor();
      pass.context.hooks.routed = nullptr;
    }
    pass.run([&] {
      if (trains()) pass.tape.emplace();
      if (layout_.pipeline_parallel > 1) {
        forward_stage(pass, action);
      } else {
        pass.loss = job_.loss(job_.parts.at(action.micro_batch));
        require(!current_context().recomputes || current_context().recomputable_stretches > 0,
                "there is nothing to recompute; wrap the model's blocks in recomputable()");
      }
      if (!trains()) return hand_over(pass, action);
      open_recording()->gradient_is_complete = [this, action](const Parameter& parameter) {
        shards_.gradient_is_complete(parameter, action.stage, action.micro_batch + 1 == job_.parts.count());
      };
      pass.tape->close();
    });
  }

  void forward_stage(Pass& pass, const PassAction& action) {
    const Stages& stages = shards_.stages;
    StageCall call{stages.model(), stages.first_layer(action.stage), stages.first_layer(action.stage + 1),
                   stages.layers()};
    if (action.stage > 0) {
      StageLinks::Message message = links_.take(action);
      call.values = std::move(message.values);
      call.noisy_ops = message.noisy_ops;
      for (const Var& input : call.values) {
        if (input.needs_gradient()) pass.inputs.push_back(GradientSlot::of(input));
      }
    }
    current_context().stage = &call;
    try {
      pass.loss = job_.loss(job_.parts.at(action.micro_batch));
      require(call.was_entered && call.is_last(),
              "under `pipeline_parallel`, the loss function must run the model with through_layers, and "
              "catch nothing that it throws");
    } catch (const StageCall::Ended&) {
      std::vector<Var> differentiable;
      std::ranges::copy_if(call.values, std::back_inserter(differentiable), &Var::needs_gradient);
      pass.results = record("stage", Tensor::empty({}, DType::fp32, shards_.device), differentiable,
                            [&pass](const Tensor& /*unused*/) {
                              std::vector<Tensor> gradients;
                              for (const Var& gradient : std::exchange(pass.gradients, {}))
                                gradients.push_back(gradient.value());
                              return gradients;
                            });
      links_.put({Kind::forward, action.micro_batch, action.stage + 1},
                 {std::move(call.values), call.noisy_ops});
    }
    current_context().stage = nullptr;
  }

  void backward(Pass& pass, const PassAction& action) {
    pass.run([&] {
      if (pass.loss) {
        pass.loss->backward(*pass.tape, pass.seed);
      } else {
        pass.gradients = links_.take(action).values;
        // A stage with only frozen layers before its end has nothing to differentiate.
        if (pass.results.needs_gradient()) pass.tape->backward(pass.results);
      }
      shards_.gradients.end_pass();
      hand_over(pass, action);
    });
    if (action.stage == 0) return;
    StageLinks::Message message;
    for (const auto& input : pass.inputs)
      message.values.emplace_back(input->gradient.defined()
                                      ? input->gradient
                                      : Tensor::zeros(input->shape, input->dtype, shards_.device));
    links_.put({Kind::backward, action.micro_batch, action.stage - 1}, std::move(message));
  }

  void hand_over(const Pass& pass, const PassAction& action) const {
    if (!pass.loss) return;
    pass.loss->sum();  // a lazy loss may run collectives, which every rank must join
    if (shards_.mesh.counts_loss() && !job_.parts.is_filler(action.micro_batch)) job_.take(*pass.loss);
  }

  ModelShards& shards_;
  const Layout& layout_ = shards_.mesh.layout;
  const PassRunner::Job& job_;
  bool follows_scripts_;
  StageLinks links_;
  std::optional<Gathering> gathering_;
  std::map<std::pair<int64_t, int64_t>, Pass> open_;  // by micro-batch and stage
};

}  // namespace

void PassRunner::run(const Job& job) {
  const Layout& layout = shards_.mesh.layout;
  const PipelineShape shape{layout.pipeline_parallel, layout.stages() / layout.pipeline_parallel,
                            job.parts.count(), job.seed.defined()};
  if (!schedules_.contains(shape))
    schedules_[shape] = schedule_of(shape, shards_.mesh.group(MeshAxis::pipeline).rank());
  Passes passes(shards_, job, follows_scripts_);
  for (const Tick& tick : schedules_[shape]) passes.run(tick);
}

}  // namespace mantissa
