#include "models/hf/config_json.h"

#include <fmt/ranges.h>

#include <fnmatch.h>
#include <algorithm>
#include <cstdint>
#include <sstream>
#include <string>
#include "core/config_keys.h"
#include "core/named_table.h"
#include "core/text.h"
#include "models/families/mixtures.h"
#include "models/family.h"

namespace mantissa {
namespace {

enum class UnreadKey : uint8_t { harmless, changes_maths, unknown };

// Shell patterns for keys that can be ignored: names, generation defaults, heads for other tasks, and options
// that affect only speed or memory.
constexpr const char* kHarmless =
    "_* *_token_id *_token_ids summary_* output_* return_dict* use_cache initializer_range n_ctx "
    "max_sequence_length max_window_layers n_special predict_special_tokens reorder_and_upcast_attn "
    "pretraining_tp is_llama_config id2label label2id num_labels problem_type finetuning_task "
    "task_specific_params prefix tokenizer_class torchscript use_bfloat16 gradient_checkpointing "
    "chunk_size_feed_forward is_decoder tie_encoder_decoder cross_attention_hidden_size tf_legacy_loss "
    "transformers.js_config attn_implementation *flash* do_sample temperature top_? typical_p m??_length "
    "num_beam* num_return_sequences *_penalty *no_repeat_ngram_size early_stopping bad_words_ids "
    "*suppress_tokens remove_invalid_values unsloth_* cache_implementation original_max_position_embeddings";

constexpr const char* kMaths =
    "auto_map transformers_weights is_encoder_decoder *quant* *compression* *rope* *rotary* *alibi* "
    "*position* "
    "*attn* *attention* *qkv* *head* *layer* *norm* *bias* *scal* *multiplier* *logit* *expert* *window* "
    "*residual* *activation* *_act";

bool matches_any(const char* patterns, const std::string& key) {
  std::istringstream words(patterns);
  for (std::string pattern; words >> pattern;) {
    if (fnmatch(pattern.c_str(), key.c_str(), 0) == 0) return true;
  }
  return false;
}

// Says whether an unread key of config.json is safe to ignore. A key whose name merely suggests maths is
// treated as changing the maths.
UnreadKey classify_unread_key(const std::string& key) {
  if (matches_any(kHarmless, key)) return UnreadKey::harmless;
  return matches_any(kMaths, key) ? UnreadKey::changes_maths : UnreadKey::unknown;
}

// Version 2 added the scales of a QAT run that started from a packed folder. Only such folders are marked so.
constexpr int64_t kFolderVersion = 2;
constexpr const char* kQatKey = "mantissa_qat";
constexpr const char* kVersionKey = "mantissa_format_version";

void note_dropout(ConfigKeys& keys, const char* name, std::vector<std::string>& rates) {
  if (const double rate = keys.number({name}).value_or(0); rate != 0)
    rates.push_back(fmt::format("{} {}", name, rate));
}

void refuse_unimplemented(ConfigKeys& keys, const TransformerConfig& config) {
  keys.only("is_causal", true);
  keys.only("layer_types", std::vector<std::string>(std::min(config.layers, TransformerConfig::kMaxLayers),
                                                    "full_attention"));
  const bool slides = keys.flag({"use_sliding_window"}).value_or(true);
  const int64_t window = keys.whole({"sliding_window"}).value_or(config.context);
  require(!slides || window >= config.context, "sliding_window = {} is not implemented", window);
}

TransformerConfig read_model(const std::string& type, ConfigKeys& keys) {
  if (std::optional<TransformerConfig> mixture = read_mixture_config(lower_case(type), keys)) return *mixture;
  const auto family = std::ranges::find_if(families(), [&](const Family& known) {
    return std::ranges::count(known.model_types, lower_case(type)) > 0;
  });
  require(family != families().end(), "model_type '{}' is not implemented; only {}, {} are", type,
          names_in(families()), kMixtureTypes);
  return family->read_config(keys);
}

ParsedConfig parse(ConfigKeys keys) {
  const bool is_ours = keys.rest().contains(kVersionKey);
  const int64_t version = keys.whole({kVersionKey}).value_or(kFolderVersion);
  require(version <= kFolderVersion, "{} {} is from a newer Mantissa; this one reads up to {}", kVersionKey,
          version, kFolderVersion);
  const std::optional<std::string> type = keys.text({"model_type"});
  require(type.has_value(), "model_type is missing; it must be one of {}", names_in(families()));
  const bool takes_images = keys.rest().contains("vision_config");
  ParsedConfig parsed{read_model(*type, keys)};
  parsed.config.tied_head = keys.flag({"tie_word_embeddings"});
  parsed.config.validate();
  parsed.reads_bytes = is_ours && keys.rest().value("eos_token_id", Json(0)).is_null();
  if (takes_images)
    parsed.notes.emplace_back("the model also takes images, but only its text model is read and written");
  refuse_unimplemented(keys, parsed.config);
  if (const auto packing = keys.object({"quantization_config"}, "quantization_config"))
    parsed.packing = PackedLayout::of(packing->rest());
  if (auto trained = keys.object({kQatKey}, kQatKey)) {
    parsed.qat_formats = read_layer_formats(trained->rest());
    parsed.has_qat_scales = trained->flag({"fixed_scales"}).value_or(false);
  }

  std::vector<std::string> rates;
  for (const char* name : {"embd_pdrop", "resid_pdrop", "attn_pdrop", "attention_dropout"})
    note_dropout(keys, name, rates);
  if (!rates.empty()) {
    parsed.training_notes.push_back(
        message("config.json's dropout ({}) is not applied; training takes `dropout`",
                fmt::to_string(fmt::join(rates, ", "))));
  }
  Json rest = keys.rest();
  for (const char* rewritten : {"architectures", "dtype", "torch_dtype", "transformers_version"})
    rest.erase(rewritten);
  for (const auto& [key, value] : rest.items()) {
    const UnreadKey kind = classify_unread_key(key);
    if (kind == UnreadKey::harmless || value.empty() || value == false) continue;
    require(kind != UnreadKey::changes_maths,
            "{} = {:.80} is not implemented; if the model runs as a plain {} without it, remove it", key,
            to_text(value), name_of(parsed.config.arch));
    parsed.notes.push_back(fmt::format("config.json's {} is unknown, and is not applied", key));
  }
  parsed.other_settings = to_text(rest);
  return parsed;
}

}  // namespace

ParsedConfig read_config_json(const std::filesystem::path& path) {
  Json json = read_python_json_object(path);
  try {
    return parse(ConfigKeys(std::move(json)));
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

const char* torch_name_of(DType dtype) {
  return dtype == DType::fp32 ? "float32" : (dtype == DType::bf16 ? "bfloat16" : "float16");
}

std::string config_json(const TransformerConfig& config, const SaveOptions& options, const Json& packing,
                        bool has_qat_scales) {
  const std::string& other_settings = options.extras.settings;
  // A new model has no special tokens. Without these nulls, `transformers` would assume GPT-2's or Llama's.
  Json json = other_settings.empty() ? Json{{"bos_token_id", nullptr}, {"eos_token_id", nullptr}}
                                     : parse_json_object(other_settings, "the extra settings");
  json["model_type"] = family_of(config.arch).model_types[0];
  json.update(config.experts.count > 0 ? write_mixture_config(config)
                                       : family_of(config.arch).write_config(config));
  json["vocab_size"] = config.vocab;
  json["tie_word_embeddings"] = config.is_tied();
  json["dtype"] = json["torch_dtype"] = torch_name_of(options.dtype);
  if (!packing.is_null()) json["quantization_config"] = packing;
  if (!options.qat_formats.empty()) json[kQatKey] = to_json(options.qat_formats);
  if (has_qat_scales) json[kQatKey]["fixed_scales"] = true;
  json[kVersionKey] = has_qat_scales ? kFolderVersion : 1;
  return to_text(json, 2) + "\n";
}

}  // namespace mantissa
