#pragma once

#include <memory>

#include "data/batch.h"
#include "models/model_folder.h"
#include "tests/support/workspace.h"

namespace mantissa::test {

inline const Words kFixtureModels{"gpt2",    "llama", "llama-tied", "qwen2",   "qwen3",    "gemma3",
                                  "mistral", "phi3",  "smollm3",    "mixtral", "qwen3-moe"};

// The results that PyTorch computed with the models in tests/fixtures, and the batch that it used in each
// step.
const Json& recorded();
Batch recorded_batch(int64_t step);

// Loads a model folder, with its weights, onto the device under test.
std::unique_ptr<Transformer> load_model(const ModelFolder& stored);
inline std::unique_ptr<Transformer> load_model(const std::filesystem::path& folder) {
  return load_model(ModelFolder(folder));
}
// Applies a JSON merge patch, in which null removes a key.
void patch_json(const std::filesystem::path& file, const std::string& patch);
// Rewrites a safetensors file with each tensor under the name that `rename` gives it, or without it if that
// is empty.
void rename_tensors(const std::filesystem::path& file,
                    const std::function<std::string(const std::string&)>& rename);

// Returns the mean cross-entropy. No engine is involved, so the model computes in FP32.
double loss_of(Transformer& model, const Batch& batch);

}  // namespace mantissa::test
