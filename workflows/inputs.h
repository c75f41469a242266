#pragma once

// Opens the models that users name.

#include "core/progress.h"
#include "data/batch.h"
#include "models/model_folder.h"

namespace mantissa {

// Where slow or noteworthy work reports to.
struct Feedback {
  std::function<void(const std::string& note)> note = [](const std::string& /*note*/) {};
  std::function<Progress(const std::string& label)> progress = [](const std::string& /*label*/) {
    return Progress();
  };
};

constexpr const char* kPlainTemplateNote =
    "the model has no chat template, so a plain one is used, with turns that start with \"User:\" and "
    "\"Assistant:\"";

bool is_checkpoint(const std::filesystem::path& path);
// Opens a Hugging Face folder, or a checkpoint of the built-in model as the model that its run would save.
// Loading a checkpoint's weights first compares its files with their checksums, unless another rank does
// (`verifies`).
ModelFolder open_model(const std::filesystem::path& path, bool verifies = true);
// Hashes evenly spaced samples of each weight file, which tells trained models apart without a full read.
std::string fingerprint_of_weights(const std::filesystem::path& model);

// Applies the adapter in the folder `adapter`, unless that is empty.
ModelFolder with_adapter(const ModelFolder& folder, const std::filesystem::path& adapter);

// The model, frozen. None of its weights is allocated yet.
std::unique_ptr<LanguageModel> load_frozen(const ModelFolder& folder);

// The model's loss on a batch of windows or of packed records.
Loss next_token_loss(LanguageModel& model, const Batch& batch);

void note_unknown_bytes(int64_t count, const Feedback& feedback);

void require_context_fits(int64_t context, const TransformerConfig& model);
// The number of sequences that gives a forward pass's GEMMs enough rows to run at full speed.
int64_t sequences_per_pass(int64_t context, Device device);

}  // namespace mantissa
