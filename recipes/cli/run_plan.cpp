#include "recipes/cli/run_plan.h"

#include <cmath>

#include "core/check.h"
#include "core/device_runtime.h"
#include "core/text.h"
#include "recipes/cli/flag_values.h"
#include "recipes/cli/memory_estimate.h"

namespace mantissa::cli {
namespace {

TransformerConfig new_model(const TrainConfig& config) {
  TransformerConfig model{.arch = architecture_named(config.arch()),
                          .layers = config.layers(),
                          .heads = config.heads(),
                          .width = config.width(),
                          .context = config.context(),
                          .vocab = config.vocab()};
  if (config.has_kv_heads()) model.kv_heads = config.kv_heads();
  if (config.has_mlp_width()) model.mlp_width = config.mlp_width();
  if (config.has_tied_head()) model.tied_head = config.tied_head();
  return model;
}

void require_agreement(const TrainConfig& config, const TransformerConfig& model) {
  const auto check = [&](std::string_view flag, bool given, const auto& asked, const auto& stored) {
    require(!given || asked == stored, "{} is {}, but the model in {} has {}; leave it out with --init", flag,
            asked, config.init(), stored);
  };
  check("--arch", config.has_arch(), lower_case(config.arch()), name_of(model.arch));
  check("--layers", config.has_layers(), config.layers(), model.layers);
  check("--heads", config.has_heads(), config.heads(), model.heads);
  check("--kv-heads", config.has_kv_heads(), config.kv_heads(), model.attention_heads().keys);
  check("--width", config.has_width(), config.width(), model.width);
  check("--mlp-width", config.has_mlp_width(), config.mlp_width(), model.hidden_width());
  check("--vocab", config.has_vocab(), config.vocab(), model.vocab);
  check("--tied-head", config.has_tied_head(), config.tied_head(), model.is_tied());
}

EngineOptions engine_options(const TrainConfig& config, Device device) {
  require(!config.has_micro_batch() || config.micro_batch() >= 1, "--micro-batch must be at least 1, not {}",
          config.micro_batch());
  EngineOptions options{
      .precision = precision_named(config.precision(), config.scale_rule()),
      .optimizer = {.lr = cosine(config.lr(), config.steps(), {config.warmup(), config.min_lr()}),
                    .beta1 = config.beta1(),
                    .beta2 = config.beta2(),
                    .weight_decay = config.weight_decay(),
                    .clip = config.clip()},
      .micro_batch = config.micro_batch(),
      .seed = config.seed(),
      .loss_scale = {.initial = static_cast<float>(config.loss_scale()),
                     .growth_interval = static_cast<int32_t>(
                         std::clamp<int64_t>(config.loss_scale_interval(), INT32_MIN, INT32_MAX))},
      .max_skips_in_a_row = config.max_skips(),
      .device = device,
      .timeout_seconds = config.timeout()};
  options.precision.exclude.assign(config.exclude().begin(), config.exclude().end());
  return options;
}

void require_room(const RunPlan& plan, const World& world, Device device) {
  const auto batch = static_cast<double>(plan.windows.batch);
  const auto context = static_cast<double>(plan.windows.context);
  const double share = std::ceil(batch / world.size());
  const double pass =
      plan.engine.micro_batch > 0 ? std::min(share, static_cast<double>(plan.engine.micro_batch)) : share;
  const MemoryEstimate needed = estimate_training(plan.model, plan.engine.precision, pass * context, device);
  const double ids = 2 * batch * context * sizeof(int32_t);
  require_memory(
      device, needed.total() + ids, world.communicator().ranks_on_node(), "training",
      fmt::format("weights and optimiser take {} (see --width, --layers and --vocab), and the batch and "
                  "activations {} (see --batch, --micro-batch and --context)",
                  describe_bytes(needed.model), describe_bytes(needed.activations + ids)));
}

}  // namespace

RunPlan::RunPlan(const TrainConfig& config, const World& world, Device device)
    : engine(engine_options(config, device)) {
  if (config.has_init()) {
    model = folder.emplace(config.init()).config();
    require_agreement(config, model);
  } else {
    model = new_model(config);
  }
  model.dropout = static_cast<float>(config.dropout());
  model.validate();
  windows = {config.batch(), config.has_context() ? config.context() : model.context, config.seed()};
  require_context_fits(windows.context, model);
  require(config.batch() >= 1, "--batch must be at least 1, not {}", config.batch());
  require(config.eval_every() >= 0, "--eval-every must be 0, for only at the end, or more, not {}",
          config.eval_every());
  require_room(*this, world, device);
}

}  // namespace mantissa::cli
