#include "workflows/run_plan.h"

#include "core/check.h"
#include "core/named_table.h"
#include "core/text.h"
#include "parallel/model_shards.h"
#include "workflows/data_settings.h"
#include "workflows/inputs.h"
#include "workflows/precision_choice.h"
#include "workflows/teacher.h"

namespace mantissa {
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
  model.sliding_window = config.sliding_window();
  model.experts.count = config.experts();
  model.experts.active = config.has_active_experts() ? config.active_experts()
                                                     : std::min(model.experts.active, config.experts());
  return model;
}

void require_agreement(const TrainConfig& config, const TransformerConfig& model) {
  const auto check = [&](std::string_view setting, bool given, const auto& asked, const auto& stored) {
    require(!given || asked == stored, "{} is {}, but the model in {} has {}; leave it out with `init`",
            with_settings(setting), asked, config.init(), stored);
  };
  check("`arch`", config.has_arch(), lower_case(config.arch()), name_of(model.arch));
  check("`layers`", config.has_layers(), config.layers(), model.layers);
  check("`heads`", config.has_heads(), config.heads(), model.heads);
  check("`kv_heads`", config.has_kv_heads(), config.kv_heads(), model.attention_heads().keys);
  check("`width`", config.has_width(), config.width(), model.width);
  check("`mlp_width`", config.has_mlp_width(), config.mlp_width(), model.mlp_units());
  check("`vocab`", config.has_vocab(), config.vocab(), model.vocab);
  check("`tied_head`", config.has_tied_head(), config.tied_head(), model.is_tied());
  check("`sliding_window`", config.has_sliding_window(), config.sliding_window(), model.sliding_window);
  check("`experts`", config.has_experts(), config.experts(), model.experts.count);
  check("`active_experts`", config.has_active_experts() && model.experts.count > 0, config.active_experts(),
        model.experts.active);
}

Layout layout_of(const TrainConfig& config) {
  const std::string wire = lower_case(config.gradient_wire());
  require(wire == "fp32" || wire == "bf16", "`gradient_wire` takes fp32 or bf16, not '{}'",
          config.gradient_wire());
  return {shard_named(config.shard()),
          config.shard_group(),
          config.tensor_parallel(),
          config.recompute(),
          wire == "fp32" ? DType::fp32 : DType::bf16,
          config.pipeline_parallel(),
          config.virtual_stages(),
          config.sequence_parallel(),
          config.context_parallel(),
          config.expert_parallel()};
}

std::optional<LoraOptions> lora_of(const TrainConfig& config, const Precision& precision) {
  if (!config.has_lora() && !config.qlora()) return {};
  require(!precision.is_qat(),
          "`precision` {} trains the weights that LoRA freezes; leave one of the two out, or take `qlora` in "
          "bf16",
          precision.name);
  require(!config.keep_zeros(),
          "`keep_zeros` cannot hold with LoRA, since merging an adapter fills the zeros");
  require(lower_case(config.optimizer()) != "muon",
          "`optimizer` muon is for the weights that LoRA freezes; adapters take adamw");
  LoraOptions options;
  if (config.has_lora()) options.rank = config.lora();
  if (config.has_lora_alpha()) options.alpha = config.lora_alpha();
  options.layers.assign(config.lora_layers().begin(), config.lora_layers().end());
  if (config.qlora()) options.base_format = format_named("nf4-dq");
  options.validate();
  return options;
}

DraftConfig draft_of(const TrainConfig& config, const TransformerConfig& model) {
  constexpr int64_t kUsualVocab = 16384;
  DraftConfig draft = DraftConfig::for_model(draft_kind_named(config.draft_head()), model);
  require(config.has_init(), "`draft_head` trains a head for a model; name that with `init`");
  for (const auto& [is_set, setting] : {std::pair(config.has_lora(), "`lora.rank`"),
                                        {config.qlora(), "`qlora`"},
                                        {config.has_teacher(), "`teacher`"},
                                        {config.tensor_parallel() > 1, "`tensor_parallel`"},
                                        {config.pipeline_parallel() > 1, "`pipeline_parallel`"},
                                        {config.context_parallel() > 1, "`context_parallel`"},
                                        {config.expert_parallel() > 1, "`expert_parallel`"},
                                        {config.keep_zeros(), "`keep_zeros`"}})
    require(!is_set, "{} does not go with `draft_head`, which trains only the head; leave it out",
            with_settings(setting));
  if (config.has_draft_depth()) draft.depth = config.draft_depth();
  require(draft.depth >= 1 && draft.depth <= DraftConfig::kMostDepth,
          "`draft_depth` must be from 1 to {}, not {}", DraftConfig::kMostDepth, draft.depth);
  const int64_t vocab = config.has_draft_vocab() ? config.draft_vocab() : kUsualVocab;
  require(vocab >= 1, "`draft_vocab` must be at least 1, not {}", vocab);
  if (draft.kind != DraftKind::eagle && vocab < model.vocab) draft.vocabulary.resize(vocab);
  return draft;
}

void require_input_kept(const TrainConfig& config) {
  std::error_code absent;
  const std::filesystem::path out = config.out();
  require(out.empty() || !equivalent(out / "model", config.init(), absent),
          "the run would overwrite its own `init` {}; choose another `out`", config.init());
  require(out.empty() || !equivalent(out / "model", config.teacher(), absent),
          "the run would overwrite its own `teacher` {}; choose another `out`", config.teacher());
}

EngineOptions engine_options(const TrainConfig& config, Device device) {
  require(!config.has_micro_batch() || config.micro_batch() >= 1, "`micro_batch` must be at least 1, not {}",
          config.micro_batch());
  EngineOptions options{
      .precision = precision_named(config.precision(), config),
      .optimizer = {.lr = schedule_named(config.schedule(), config.lr(), config.steps(),
                                         {config.warmup(), config.min_lr(), config.cooldown()}),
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
      .keep_zeros = config.keep_zeros(),
      .cuda_graph = !config.no_cuda_graph(),
      .z_loss = config.z_loss(),
      .balance_loss = config.balance_loss()};
  // Assigned separately, because GCC 12 destroys nested members twice if a later initialiser throws.
  options.layout = layout_of(config);
  constexpr auto kStates =
      std::to_array<Named<OptimizerState>>({{"fp32", OptimizerState::fp32}, {"lean", OptimizerState::lean}});
  options.optimizer.rule = lower_case(config.optimizer());
  options.optimizer.state = row_named(kStates, config.optimizer_state(), "`optimizer_state`").value;
  options.optimizer.muon_momentum = config.muon_momentum();
  return options;
}

RunOptions run_options(const TrainConfig& config, Device device) {
  constexpr auto kActions =
      std::to_array<Named<OnSpike>>({{"warn", OnSpike::warn}, {"rollback", OnSpike::rollback}});
  RunOptions options;
  options.engine = engine_options(config, device);
  options.steps = config.steps();
  options.out = config.out();
  options.eval_every = config.eval_every();
  options.checkpoints = {
      .every = config.save_every(), .keep = config.keep(), .keep_every = config.keep_every()};
  options.blocking_saves = config.blocking_saves();
  options.monitor = config.monitor();
  options.on_spike = row_named(kActions, config.on_spike(), "`on_spike`").value;
  options.max_rollbacks = config.max_rollbacks();
  options.save_operands = config.save_operands();
  options.report = config.report();
  options.validate();
  // These are validated with `resume`, which a config does not hold.
  if (config.has_from_step()) options.from_step = config.from_step();
  options.skip_batches = config.skip_batches();
  return options;
}

}  // namespace

std::string describe_shape(const TransformerConfig& model, int64_t context) {
  const ExpertsConfig& experts = model.experts;
  return fmt::format(
      "{}, {}, {}width {}, context {}; {} parameters", name_of(model.arch), counted(model.layers, "layer"),
      experts.count > 0 ? fmt::format("{} of {} active, ", experts.active, counted(experts.count, "expert"))
                        : "",
      model.width, context, with_commas(std::llround(std::min(model.parameter_count(), 0x1p62))));
}

RunPlan::RunPlan(const TrainConfig& config, int64_t ranks, Device device, const ModelFolder* init)
    : ranks(ranks), run(run_options(config, device)), lora(lora_of(config, run.engine.precision)) {
  check_data_settings(config);
  require(!config.has_epochs() || !config.has_steps(),
          "`epochs` sets the steps, so leave out either that or `steps`");
  require(!config.has_epochs() || (config.epochs() > 0 && config.epochs() <= 1e9),
          "`epochs` must be above 0 and at most 1e9, not {}", config.epochs());
  require(!config.has_init() || !config.has_tokenizer(),
          "`tokenizer` is for a new model, and the one in `init` has its own; leave it out");
  if (config.has_teacher()) teacher.emplace(open_model(config.teacher()));
  if (config.has_init()) {
    model = folder.emplace(init != nullptr ? *init : open_model(config.init())).config();
    require_agreement(config, model);
    if (!lora && !config.has_draft_head()) folder = folder->unpacked();
  } else if (config.has_tokenizer()) {
    model = new_model(config);
    // A teacher often has more rows than its tokenizer has tokens.
    if (teacher && !config.has_vocab()) model.vocab = teacher->config().vocab;

    model = folder
                .emplace(init != nullptr ? *init
                                         : ModelFolder::with_tokenizer(config.tokenizer(), model,
                                                                       config.has_vocab() || teacher))
                .config();
  } else {
    model = new_model(config);
  }
  model.dropout = static_cast<float>(config.dropout());
  model.validate();
  windows = {config.batch(), config.has_context() ? config.context() : model.context, config.seed()};
  require_context_fits(windows.context, model);
  require(config.batch() >= 1, "`batch` must be at least 1, not {}", config.batch());
  require(windows.context >= 1, "`context` must be at least 1, not {}", windows.context);
  require_input_kept(config);
  if (config.has_draft_head()) draft = draft_of(config, model);
  require(!draft || windows.context >= 2, "`draft_head` needs a `context` of at least 2");
  if (teacher) {
    require_same_tokens("`teacher`", *teacher, folder ? &*folder : nullptr);
    require_teacher_fits("`teacher`", *teacher, model.vocab, windows.context);
  }
  run.engine.layout.validate_for(ranks, sizes_of(model));
}

std::unique_ptr<LanguageModel> RunPlan::make_model() const {
  std::unique_ptr<LanguageModel> made = make_language_model(model);
  if (folder) folder->load_into(*made);
  if (lora) add_lora(*made, *lora);
  return made;
}

estimates::Workload RunPlan::workload() const {
  const EngineOptions& engine = run.engine;
  estimates::Workload work{model, engine.precision, windows.context, windows.batch, engine.micro_batch,
                           ranks, engine.layout};
  work.monitors = run.monitor > 0;
  work.optimizer = engine.optimizer.rule;
  work.state = engine.optimizer.state;
  if (teacher) work.teacher = {teacher->config(), estimates::Frozen::of(*teacher)};
  if (draft && folder) {
    // A stand-in for the head: a block for each step, with the head's vocabulary.
    work.model = draft->block;
    work.model.layers = draft->kind == DraftKind::medusa ? 1 : draft->depth;
    work.model.vocab = draft->classes() * (draft->kind == DraftKind::medusa ? draft->depth : 1);
    work.model.tied_head = true;
    work.teacher = {model, estimates::Frozen::of(*folder)};
  }
  if (!lora) return work;
  estimates::Frozen frozen = folder ? estimates::Frozen::of(*folder) : estimates::Frozen();
  if (lora->base_format && !frozen.packed_bytes)
    frozen.packed_bytes = estimates::bytes_per_value(*lora->base_format, work.width());
  frozen.adapter_rank = lora->rank;
  work.frozen = frozen;
  return work;
}

RunSettings RunPlan::settings(const TrainConfig& config) const {
  RunSettings all;
  const auto add = [&](const char* name, const auto& value) {
    all.emplace_back(name, fmt::format("{}", value));
  };
  add("--arch", name_of(model.arch));
  add("--layers", model.layers);
  add("--heads", model.heads);
  add("--kv-heads", model.attention_heads().keys);
  add("--width", model.width);
  add("--mlp-width", model.mlp_units());
  add("--context", windows.context);
  add("--vocab", model.vocab);
  add("--tied-head", model.is_tied());
  add("--sliding-window", model.sliding_window);
  add("--experts", model.experts.count);
  if (model.experts.count > 0) add("--active-experts", model.experts.active);
  add("--dropout", model.dropout);
  add("the norms' epsilon", model.norm_epsilon);
  add("the activation", static_cast<int>(model.activation));
  add("RoPE's base", model.rope_theta);
  add("RoPE's scaling", model.rope_scaling ? model.rope_scaling->factor : 1);

  add("--batch", config.batch());
  add("--lr", config.lr());
  add("--min-lr", config.min_lr());
  add("--warmup", config.warmup());
  add("--schedule", lower_case(config.schedule()));
  if (lower_case(config.schedule()) == "wsd") add("--cooldown", config.cooldown());
  add("--draft-head", draft ? name_of(draft->kind) : "not given");
  if (draft) add("--draft-depth", draft->depth);
  if (lora) {
    add("--lora-alpha", lora->alpha.value_or(2.0 * static_cast<double>(lora->rank)));
    add("--qlora", lora->base_format.has_value());
  }
  return all;
}

}  // namespace mantissa
