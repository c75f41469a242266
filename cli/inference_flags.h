#pragma once

// What `generate` and `serve` share: their flags, and the model with its draft.

#include "cli/command.h"
#include "cli/status.h"
#include "inference/engine.h"
#include "workflows/config.h"

namespace mantissa::cli {

struct InferenceFlags {
  std::string model, adapter, draft, config_file;
  std::string kv_cache = "auto", precision = "fp32";
  std::optional<int64_t> draft_tokens, cache_tokens, max_running, pass_tokens;
  bool no_prefix_cache = false;
  TrainConfig config;

  void add_to(std::vector<Flag>& flags);
};

// The constructor checks all that it can without reading weights.
class InferenceSetup {
 public:
  InferenceSetup(const InferenceFlags& flags, Device device, Status& status);

  const ModelFolder& folder() const { return folder_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  const InferenceOptions& options() const { return options_; }
  // Why the model's tokens have no text, or empty if they do.
  std::string lack_of_text() const;
  std::vector<int32_t> prompt_tokens(const std::string& text) const;
  std::vector<int32_t> end_tokens() const;

  // Loads the weights. Unless --cache-tokens says otherwise, the pool holds `wanted_tokens` if memory allows.
  InferenceEngine& start(int64_t wanted_tokens);
  // The size of the pool.
  std::string describe_cache() const;

 private:
  double token_bytes() const;

  const InferenceFlags& flags_;
  Device device_;
  ModelFolder folder_;
  Tokenizer tokenizer_;
  std::optional<ModelFolder> draft_folder_;
  InferenceOptions options_;
  std::unique_ptr<LanguageModel> model_, draft_;
  std::optional<InferenceEngine> engine_;
};

}  // namespace mantissa::cli
