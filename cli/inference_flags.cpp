#include "cli/inference_flags.h"

#include "cli/train_config.h"
#include "core/check.h"
#include "core/device_runtime.h"
#include "core/files.h"
#include "models/draft_folder.h"
#include "nn/paged_cache.h"
#include "workflows/idle_settings.h"
#include "workflows/precision_choice.h"
#include "workflows/teacher.h"

namespace mantissa::cli {

void InferenceFlags::add_to(std::vector<Flag>& flags) {
  flags.insert(flags.begin(), {flag("--model", "DIR",
                                    "a Hugging Face model folder, quantised or not, or a checkpoint", model),
                               flag("--adapter", "DIR", "a LoRA adapter to apply", adapter)});
  for (Flag own :
       {flag("--draft", "lookup|DIR",
             "speculate from the text itself, a cheaper model, or a trained head; the answer stays the same",
             draft),
        flag("--draft-tokens", "N", "most draft tokens to verify in a pass (default: 7)", draft_tokens),
        flag("--kv-cache", "FORMAT",
             "bf16, fp16, fp8, int8, fp4, kivi4 or kivi2 (default: as the activations)", kv_cache),
        flag("--cache-tokens", "N",
             "tokens that the KV cache holds for all requests (default: by the memory)", cache_tokens),
        flag("--max-running", "N", "most requests that run at once (default: 64)", max_running),
        flag("--pass-tokens", "N", "most tokens in one pass; a longer prompt takes several (default: 512)",
             pass_tokens),
        flag("--no-prefix-cache", "compute each prompt whole, even if an earlier one began alike",
             no_prefix_cache),
        config_flag("no_cuda_graph", config)}) {
    own.group = "Engine";
    flags.push_back(std::move(own));
  }
  add_inference_flags(flags, precision, config_file, config);
}

InferenceSetup::InferenceSetup(const InferenceFlags& flags, Device device, Status& status)
    : flags_(flags),
      device_(device),
      folder_(status.open_model(flags.model, flags.adapter)),
      tokenizer_(folder_.tokenizer()) {
  options_.precision =
      precision_named(flags.precision, ConfigFile(flags.config_file, flags.config).config()).at_end();
  options_.kv_cache = flags.kv_cache;
  options_.cache_tokens = flags.cache_tokens.value_or(options_.cache_tokens);
  options_.max_running = flags.max_running.value_or(options_.max_running);
  options_.pass_tokens = flags.pass_tokens.value_or(options_.pass_tokens);
  options_.shares_prefixes = !flags.no_prefix_cache;
  options_.cuda_graph = !flags.config.no_cuda_graph();
  options_.seed = flags.config.seed();
  Speculation& speculation = options_.speculation;
  speculation.tokens = flags.draft_tokens.value_or(speculation.tokens);
  options_.validate();
  speculation.lookup = lower_case(flags.draft) == "lookup";
  if (!speculation.lookup && !flags.draft.empty()) {
    const std::filesystem::path draft = flags.draft;
    require(is_taken(draft),
            "--draft takes lookup, or the folder of a model or of a trained head; there is no {}", draft);
    require(!holds_draft_head(draft / "draft"), "--draft {} is a run's folder; its head is {}", draft,
            draft / "draft");
    if (holds_draft_head(draft)) {
      load_draft_head(speculation.head = draft, folder_.config());  // refuses one that does not fit
    } else {
      require_teacher_fits("--draft", draft_folder_.emplace(status.open_model(draft)), folder_.config().vocab,
                           1);
      require_same_tokens("--draft", *draft_folder_, &folder_);
    }
  }
  status.note_if_unrounded(folder_, options_.precision);
  status.note_idle(flags.draft_tokens && flags.draft.empty(), "--draft-tokens", "there is no --draft");
  status.notes(notes_on_idle_formats(flags.config, {options_.precision}));
}

std::string InferenceSetup::lack_of_text() const {
  if (folder_.has_tokenizer() || (folder_.takes_text() && folder_.config().vocab <= 2 * tokenizer_.size()))
    return {};
  return fmt::format(
      "{} has a vocabulary of {} but no tokenizer.json, so its tokens have no text; copy that file into it",
      flags_.model, folder_.config().vocab);
}

std::vector<int32_t> InferenceSetup::prompt_tokens(const std::string& text) const {
  std::vector<int32_t> tokens = tokenizer_.prompt_prefix();
  std::ranges::copy(tokenizer_.encode(text), std::back_inserter(tokens));
  if (!tokens.empty()) return tokens;
  const std::optional<int32_t> start = folder_.has_tokenizer() ? folder_.start_token() : std::nullopt;
  return start ? std::vector{*start} : tokenizer_.encode("\n");
}

// Without a tokenizer the ids are bytes, and any end token in the config is only a `transformers` default.
std::vector<int32_t> InferenceSetup::end_tokens() const {
  return folder_.has_tokenizer() ? folder_.end_tokens() : std::vector<int32_t>();
}

double InferenceSetup::token_bytes() const {
  const auto of = [&](std::string_view format, const TransformerConfig& model, int64_t layers) {
    return static_cast<double>(
        layers * cache_format_named(format).token_bytes(model.attention_heads(), options_.precision.compute));
  };
  const TransformerConfig &model = folder_.config(), &draft = draft_folder_ ? draft_folder_->config() : model;
  return of(options_.kv_cache, model, model.layers) +
         of("auto", draft, draft_folder_ ? draft.layers : (options_.speculation.head.empty() ? 0 : 1));
}

InferenceEngine& InferenceSetup::start(int64_t wanted_tokens) {
  model_ = load_frozen(folder_);
  if (draft_folder_) options_.speculation.model = (draft_ = load_frozen(*draft_folder_)).get();
  for (LanguageModel* each : {model_.get(), draft_.get()}) {
    if (each != nullptr) each->initialize(1, device_, options_.precision.compute);
  }
  // The rest is for activations and, on the host, for other programs.
  const double share = device_ == Device::cpu ? 0.25 : 0.7,
               available = runtime_of(device_).available_bytes(1) / token_bytes();
  const double one_request = std::min(static_cast<double>(folder_.config().context), 0.8 * available);
  if (!flags_.cache_tokens)
    options_.cache_tokens = static_cast<int64_t>(std::clamp(
        std::min(static_cast<double>(wanted_tokens), std::max(share * available, one_request)), 1.0, 0x1p30));
  require_memory(device_, static_cast<double>(options_.cache_tokens) * token_bytes(), 1, "the KV cache",
                 "lower --cache-tokens, or choose a narrower --kv-cache");
  // KIVI keeps FP16 blocks for each request that may run.
  options_.max_running =
      std::min(options_.max_running,
               ceil_div(options_.cache_tokens, cache_format_named(options_.kv_cache).block_tokens()));
  return engine_.emplace(*model_, options_);
}

std::string InferenceSetup::describe_cache() const {
  const int64_t tokens =
      round_up(options_.cache_tokens, cache_format_named(options_.kv_cache).block_tokens());
  return fmt::format("{} in {}", counted(tokens, "token"),
                     describe_bytes(static_cast<double>(tokens) * token_bytes()));
}

}  // namespace mantissa::cli
