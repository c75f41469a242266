#include "workflows/checkpoint_model.h"

#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "models/hf/tensor_names.h"
#include "train/checkpoint/progress.h"
#include "train/checkpoint/rank_files.h"
#include "workflows/inputs.h"
#include "workflows/run_folder.h"
#include "workflows/run_plan.h"

namespace mantissa {
namespace {

// A checkpoint's run may have started from another checkpoint, and so on. This limit also ends a loop of
// them.
constexpr int kMostAncestors = 64;

TrainConfig config_of(const Manifest& manifest, const std::filesystem::path& checkpoint) {
  if (!manifest.config().empty()) return parse_config(manifest.config(), manifest_file(checkpoint));
  require(std::ranges::count(settings_of(manifest), "--arch", &RunSettings::value_type::first) > 0,
          "{} is from a program with its own model, which only that program can build; let it resume from "
          "the checkpoint and save its weights",
          checkpoint);
  // The first release kept the config only in the run's folder.
  const std::filesystem::path file = weakly_canonical(checkpoint / ".." / ".." / kConfigFile);
  require(is_taken(file), "{} does not describe its model, so it needs its run's {}", checkpoint, file);
  return ConfigFile(file).config();
}

RunPlan plan_of(TrainConfig config, const std::filesystem::path& checkpoint) {
  thread_local int ancestors = 0;
  require(ancestors < kMostAncestors, "{} descends from more than {} other checkpoints", checkpoint,
          kMostAncestors);
  require(!config.has_init() || is_taken(config.init()),
          "{} needs the model that its run started from, but {} is gone; put it back", checkpoint,
          config.init());
  require(!config.has_tokenizer() || is_taken(config.tokenizer()),
          "{} needs its run's tokenizer, but {} is gone; put it back", checkpoint, config.tokenizer());
  config.clear_tensor_parallel();
  config.clear_pipeline_parallel();
  config.clear_context_parallel();
  config.clear_expert_parallel();
  config.clear_shard_group();
  config.clear_dropout();
  config.clear_teacher();
  ++ancestors;
  const std::shared_ptr<void> leave(nullptr, [](void* /*none*/) { --ancestors; });
  return {config, 1, Device::cpu};
}

void assign_masters(const Manifest& manifest, const std::filesystem::path& checkpoint, LanguageModel& model) {
  std::map<std::string, Parameter*> trained;
  for (Parameter* parameter : model.parameters()) {
    if (!parameter->is_frozen()) trained[parameter->name()] = parameter;
  }
  const std::map<std::string, Initializer> masters = stored_masters(manifest, checkpoint);
  for (const Manifest::Parameter& stored : manifest.parameters()) {
    const auto own = trained.extract(stored.name());
    require(!own.empty() && std::ranges::equal(own.mapped()->shape(), stored.shape()),
            "{} does not fit its run's config: that model has no such {}", checkpoint, stored.name());
    own.mapped()->assign(masters.at(stored.name()));
  }
  if (!trained.empty())
    fail("{} does not fit its run's config: it lacks {}", checkpoint, trained.begin()->first);
}

// Rebuilds the frozen base with its adapters, and lets `model` read each merged weight when it needs it.
void assign_merged(const Manifest& manifest, const std::filesystem::path& checkpoint, const RunPlan& plan,
                   bool has_base, LanguageModel& model) {
  const std::vector<std::string> changes =
      changed_settings(settings_of(manifest),
                       {{kFrozenBase, has_base ? fingerprint_of_weights(plan.folder->path()) : "random"}});
  if (!changes.empty()) fail("{} holds adapters for another base model: {}", checkpoint, changes[0]);
  const std::shared_ptr<LanguageModel> adapted = plan.make_model();
  assign_masters(manifest, checkpoint, *adapted);
  adapted->initialize(plan.run.engine.seed, Device::cpu, DType::bf16);
  const std::vector<StoredParameter> sources = stored_parameters(*adapted),
                                     targets = stored_parameters(model);
  for (size_t index = 0; index < sources.size(); ++index)
    targets[index].parameter->assign(made_whole(
        [adapted, source = sources[index]](const RandomStream& /*unused*/) { return merged_value(source); }));
}

}  // namespace

ModelFolder model_in_checkpoint(const std::filesystem::path& checkpoint, bool verifies) {
  const auto manifest = std::make_shared<const Manifest>(read_manifest(checkpoint));
  require_known_version(*manifest, checkpoint);
  const TrainConfig config = config_of(*manifest, checkpoint);
  require(!config.has_draft_head(),
          "{} holds a draft head, not a model; finish its run, and name the folder draft as `draft`",
          checkpoint);
  const RunPlan plan = plan_of(config, checkpoint);
  require(plan.lora || plan.model.layers <= manifest->parameters_size(),
          "{} does not fit its run's config: it has too few parameters", checkpoint);
  const Precision& precision = plan.run.engine.precision;
  // A checkpoint does not repeat the fixed scales of the folder that its run started from.
  const bool has_scales = precision.is_qat() && plan.folder && plan.folder->has_qat_scales();
  const auto load = [=](LanguageModel& model) {
    if (has_scales) plan.folder->load_into(model);
    for (int rank = 0; verifies && rank < manifest->files_size(); ++rank)
      verify_rank_file(*manifest, checkpoint, rank);
    plan.lora ? assign_merged(*manifest, checkpoint, plan, config.has_init(), model)
              : assign_masters(*manifest, checkpoint, model);
  };
  return {checkpoint, plan.model,
          qat_formats(*(has_scales ? plan.make_model() : make_language_model(plan.model)), precision),
          plan.folder ? &*plan.folder : nullptr, load};
}

}  // namespace mantissa
