#include "workflows/inputs.h"

#include <algorithm>

#include "core/check.h"
#include "core/checksum.h"
#include "core/files.h"
#include "core/text.h"
#include "data/packing.h"
#include "models/draft_folder.h"
#include "train/checkpoint/directory.h"
#include "train/checkpoint/manifest.h"
#include "workflows/checkpoint_model.h"

namespace mantissa {

bool is_checkpoint(const std::filesystem::path& path) { return is_taken(manifest_file(path)); }

ModelFolder open_model(const std::filesystem::path& path, bool verifies) {
  if (is_checkpoint(path)) return model_in_checkpoint(path, verifies);
  require(!holds_draft_head(path / "draft"), "{} is a run that trained the draft head {}, not a model", path,
          path / "draft");
  if (const std::vector<int64_t> steps =
          is_taken(path / "checkpoints") ? CheckpointDirectory::steps_in(path) : std::vector<int64_t>();
      !steps.empty() && !is_taken(path / "config.json") && !is_taken(path / "model"))
    fail("{} is the folder of a run that has not finished; its newest checkpoint is {}", path,
         CheckpointDirectory::checkpoint_of(path, steps[0]));
  require(!holds_draft_head(path),
          "{} is a draft head, not a model; name it as `draft`, beside the model that it is for", path);
  return ModelFolder(path);
}

std::string fingerprint_of_weights(const std::filesystem::path& model) {
  constexpr int64_t kStretches = 256, kStretchBytes = 4096;
  std::string sample;
  for (const std::filesystem::path& path : entries_of(model)) {
    if (path.extension() != ".safetensors" && path != manifest_file(model)) continue;
    const File file(path, File::Mode::read);
    std::string stretch(std::min(file.size(), kStretchBytes), '\0');
    for (int64_t index = 0; index <= kStretches; ++index) {
      file.read((file.size() - std::ssize(stretch)) * index / kStretches, std::ssize(stretch),
                stretch.data());
      sample += stretch;
    }
  }
  return fmt::format("weights with the checksum {:016x}", Checksum::of(sample));
}

std::unique_ptr<LanguageModel> load_frozen(const ModelFolder& folder) {
  std::unique_ptr<LanguageModel> model = make_language_model(folder.config());
  folder.load_into(*model);
  model->freeze();
  return model;
}

ModelFolder with_adapter(const ModelFolder& folder, const std::filesystem::path& adapter) {
  if (adapter.empty()) return folder;
  require(!is_checkpoint(adapter),
          "{} is a checkpoint, which includes its base model; name it as `model`, and leave out `adapter`",
          adapter);
  require(!is_taken(adapter / "adapter" / "adapter_config.json"), "{} is a run's folder; its adapter is {}",
          adapter, adapter / "adapter");
  std::error_code absent;
  require(
      !equivalent(adapter / ".." / "model", folder.path(), absent) ||
          !is_taken(adapter / ".." / "summary.json"),
      "{} has that adapter merged into it already; leave out `adapter`, or name the run's `init` as `model`",
      folder.path());
  require(!equivalent(adapter, folder.path(), absent),
          "{} holds that adapter, which is applied already; leave out `adapter`", folder.path());
  try {
    ModelFolder adapted = folder.with_adapter(adapter);
    load_frozen(adapted);  // checks every tensor's name and shape
    return adapted;
  } catch (const Error& error) {
    fail("`adapter` {} cannot be applied to {}: {}", adapter, folder.path(), error.what());
  }
}

Loss next_token_loss(LanguageModel& model, const Batch& batch) {
  return cross_entropy(model(batch.inputs, sequences_of(batch)), batch.targets);
}

void note_unknown_bytes(int64_t count, const Feedback& feedback) {
  if (count > 0)
    feedback.note(fmt::format("dropped {} for which the vocabulary has no token", counted(count, "byte")));
}

void require_context_fits(int64_t context, const TransformerConfig& model) {
  require(context >= 1 && context <= model.context, "`context` must be from 1 to the model's {}, not {}",
          model.context, context);
}

int64_t sequences_per_pass(int64_t context, Device device) {
  return std::max<int64_t>((device == Device::cpu ? 2048 : 16384) / context, 1);
}

}  // namespace mantissa
