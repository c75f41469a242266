#include "workflows/idle_settings.h"

#include <algorithm>

#include "core/check.h"
#include "core/named_table.h"
#include "models/family.h"

namespace mantissa {
namespace {

class Notes {
 public:
  void idle_if(bool applies, std::string_view setting, std::string_view reason) {
    if (applies)
      lines.push_back(with_settings(fmt::format("`{}` has no effect, because {}", setting, reason)));
  }

  std::vector<std::string> lines;
};

bool any_recipe(const std::vector<Precision>& precisions,
                const std::function<bool(const Precision&, const Recipe&)>& holds) {
  return std::ranges::any_of(precisions, [&](const Precision& precision) {
    return holds(precision, precision.recipe) ||
           std::ranges::any_of(precision.overrides,
                               [&](const RecipeOverride& change) { return holds(precision, change.recipe); });
  });
}

void note_schedule(const TrainConfig& config, const std::vector<Precision>& precisions, Notes& notes) {
  const TrainConfig usual;
  const int64_t steps = config.steps();
  if (steps > 0 && config.warmup() > steps)
    notes.lines.push_back(
        message("the warm-up of {} steps is longer than the run, which never reaches `lr`; lower `warmup`",
                config.warmup()));
  notes.idle_if(config.min_lr() != usual.min_lr() && config.min_lr() > config.lr(), "min_lr",
                "it is above `lr`, at which the rate stays");
  const std::string schedule = lower_case(config.schedule());
  notes.idle_if(config.min_lr() != usual.min_lr() && schedule == "constant", "min_lr",
                "`schedule` is constant");
  notes.idle_if(config.cooldown() != usual.cooldown() && schedule != "wsd", "cooldown",
                "`schedule` is not wsd");
  notes.idle_if(config.muon_momentum() != usual.muon_momentum() && lower_case(config.optimizer()) != "muon",
                "muon_momentum", "`optimizer` is not muon");
  if (lower_case(config.optimizer_state()) == "lean" &&
      std::ranges::count(precisions, DType::fp32, &Precision::compute) > 0)
    notes.lines.push_back(
        message("a precision that computes in fp32 keeps fp32 weights, so `optimizer_state` lean shrinks "
                "only its moments"));
  const bool is_qat = std::ranges::any_of(precisions, &Precision::is_qat),
             scales = std::ranges::any_of(precisions, &Precision::loss_scaling);
  notes.idle_if(config.has_qat_start() && !is_qat, "qat_start", "the precision is not one for QAT");
  if (is_qat && config.qat_start() > steps)
    notes.lines.push_back(
        message("`qat_start` {} is beyond the last step, so no step rounds", config.qat_start()));
  notes.idle_if(config.loss_scale() != usual.loss_scale() && !scales, "loss_scale",
                "the precision does not scale the loss");
  notes.idle_if(config.loss_scale_interval() != usual.loss_scale_interval() && !scales, "loss_scale_interval",
                "the precision does not scale the loss");
  notes.idle_if(config.monitor() > steps, "monitor", "the run has fewer steps");
  notes.idle_if(config.eval_every() > steps, "eval_every", "the run has fewer steps");
}

void note_settling(const TrainConfig& config, const std::vector<Precision>& precisions, Notes& notes) {
  for (const Precision& precision : precisions) {
    const auto own =
        std::ranges::find(config.recipe(), precision.name, [](const auto& recipe) { return recipe.name(); });
    if (own != config.recipe().end() && own->has_pull() && !own->pull().has_strength() &&
        precision.pull.strength == 0)
      notes.lines.push_back(
          fmt::format("the pull of '{}' has no effect, because it has no strength", precision.name));
    const auto [threshold, start, period, window] = precision.osci_reset;
    if (threshold > 0 &&
        static_cast<int64_t>(start * static_cast<double>(config.steps())) + window >= config.steps())
      notes.lines.push_back(fmt::format(
          "the osci_reset of '{}' has no effect, because the run ends before its first window does",
          precision.name));
  }
}

void note_layout(const TrainConfig& config, const RunPlan& plan, Notes& notes) {
  const EngineOptions& engine = plan.run.engine;
  const bool alone = engine.layout.gradient_ranks(plan.ranks) == 1;
  notes.idle_if(engine.layout.shard != Shard::none && engine.layout.slices(plan.ranks) == 1, "shard",
                "there is only one rank to shard over");
  notes.idle_if(config.shard_group() > 0 && engine.layout.shard == Shard::none, "shard_group",
                "`shard` is none");
  notes.idle_if(engine.layout.gradient_wire != DType::fp32 && alone, "gradient_wire",
                "no gradients are summed between ranks");
  notes.idle_if(config.micro_batch() > plan.workload().share(), "micro_batch",
                "a rank's share of the batch is smaller");
  notes.idle_if(config.sequence_parallel() && config.tensor_parallel() == 1, "sequence_parallel",
                "`tensor_parallel` is 1");
  notes.idle_if(config.virtual_stages() > 1 && config.pipeline_parallel() == 1, "virtual_stages",
                "`pipeline_parallel` is 1");
  notes.idle_if(config.no_cuda_graph() && engine.device == Device::cpu, "no_cuda_graph",
                "the run is on the CPU");
}

void note_checkpoints(const TrainConfig& config, const RunPlan& plan, Notes& notes) {
  const int64_t every = config.save_every();
  notes.idle_if(config.max_rollbacks() != TrainConfig().max_rollbacks() && plan.run.on_spike == OnSpike::warn,
                "max_rollbacks", "`on_spike` is warn");
  notes.idle_if(config.blocking_saves() && every == 0, "blocking_saves", "`save_every` is 0");
  if (config.keep_every() > 0 && (every == 0 || config.keep_every() % every != 0))
    notes.lines.push_back(message(
        "`keep_every` {} keeps only checkpoints that are saved, and `save_every` {} does not divide it",
        config.keep_every(), every));
}

// Says before the training, and not after it, that other engines will refuse the quantised model.
void note_qat_groups(const RunPlan& plan, const std::vector<Precision>& precisions, Notes& notes) {
  const estimates::Workload whole{plan.model, {}};
  for (const Precision& precision : precisions) {
    const QuantSpec& weight = precision.recipe.forward.right.format;
    if (!precision.recipe.straight_through || weight.block_scale != BlockScale::fp32 ||
        weight.block.columns <= 1)
      continue;
    for (const estimates::Matrix& matrix : whole.block()) {
      if (std::fmod(matrix.inputs, weight.block.columns) == 0) continue;
      notes.lines.push_back(
          message("groups of {} do not divide a layer's {} inputs, so only Mantissa will read the quantised "
                  "model; choose another `group_size`",
                  weight.block.columns, matrix.inputs));
      return;
    }
  }
}

}  // namespace

std::vector<std::string> notes_on_idle_formats(const TrainConfig& config,
                                               const std::vector<Precision>& precisions) {
  const auto has_e8m0 = [](const Precision& /*precision*/, const Recipe& recipe) {
    return std::ranges::any_of(recipe.gemms(), [](const GemmSpec& gemm) {
      return gemm.left.format.block_scale == BlockScale::e8m0 ||
             gemm.right.format.block_scale == BlockScale::e8m0;
    });
  };
  const auto has_groups = [](const Precision& /*precision*/, const Recipe& recipe) {
    return recipe.forward.right.format.block_scale == BlockScale::fp32 ||
           recipe.input_gradient.right.format.block_scale == BlockScale::fp32;
  };
  const auto rounds_more = [](const Precision& precision, const Recipe& recipe) {
    return recipe != Recipe::of({precision.fallback}, {precision.fallback}, {precision.fallback});
  };
  Notes notes;
  notes.idle_if(config.has_scale_rule() && !any_recipe(precisions, has_e8m0), "scale_rule",
                "no format in use has E8M0 scales, as the MX formats do");
  notes.idle_if(config.has_group_size() && !any_recipe(precisions, has_groups), "group_size",
                "no weights have FP32 scales by group, as int4's do");
  notes.idle_if(!config.exclude().empty() && !any_recipe(precisions, rounds_more), "exclude",
                "the precision rounds all layers alike");
  return notes.lines;
}

std::vector<std::string> notes_on_idle_settings(const TrainConfig& config, const RunPlan& plan,
                                                const std::vector<Precision>& precisions) {
  Notes notes{notes_on_idle_formats(config, precisions)};
  notes.idle_if(config.has_lora_alpha() && !plan.lora, "lora_alpha",
                "there is no `lora`, so every weight is trained");
  notes.idle_if(!config.lora_layers().empty() && !plan.lora, "lora_layers",
                "there is no `lora`, so every weight is trained");
  notes.idle_if(config.has_draft_depth() && !plan.draft, "draft_depth", "there is no `draft_head`");
  notes.idle_if(config.has_draft_vocab() && (!plan.draft || plan.draft->kind == DraftKind::eagle),
                "draft_vocab", "`draft_head` is neither medusa nor eagle3");
  notes.idle_if(config.dropout() > 0 && plan.draft, "dropout", "a draft head has none");
  notes.idle_if(config.recompute() && plan.draft, "recompute", "a draft head keeps its activations");
  notes.idle_if(config.keep_zeros() && !config.has_init(), "keep_zeros", "a new model has no zeros to keep");
  notes.idle_if(config.sliding_window() > 0 && !has_window(plan.model), "sliding_window",
                "no layer of this model slides");
  const bool is_dense = plan.model.experts.count == 0;
  notes.idle_if(config.has_active_experts() && is_dense, "active_experts", "the model has no `experts`");
  notes.idle_if(config.balance_loss() != TrainConfig().balance_loss() && is_dense, "balance_loss",
                "the model has no `experts`");
  note_schedule(config, precisions, notes);
  note_settling(config, precisions, notes);
  note_layout(config, plan, notes);
  note_checkpoints(config, plan, notes);
  if (!plan.folder || !plan.folder->has_qat_scales()) note_qat_groups(plan, precisions, notes);
  return notes.lines;
}

}  // namespace mantissa
