#include "models/draft_folder.h"

#include <algorithm>
#include <utility>

#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "core/text.h"
#include "kernels/elementwise.h"
#include "models/families/llama.h"
#include "models/hf/config_json.h"
#include "models/hf/unclaimed.h"

namespace mantissa {
namespace {

constexpr int64_t kVersion = 1;
constexpr const char* kVersionKey = "mantissa_format_version";
constexpr const char* kTapsKey = "eagle_aux_hidden_state_layer_ids";

std::optional<DraftKind> kind_in(const Json& config, const std::filesystem::path& folder) {
  const std::string names = lower_case(to_text(config.value("architectures", Json())) +
                                       to_text(config.value("model_type", Json())));
  for (const DraftKind kind : {DraftKind::medusa, DraftKind::eagle3, DraftKind::eagle}) {
    if (names.find(name_of(kind)) != std::string::npos) return kind;
  }
  // The first published heads call themselves plain Llamas.
  if (config.contains("draft_vocab_size")) return DraftKind::eagle3;
  if (config.value("num_hidden_layers", Json()) != 1 || !is_taken(folder / "model.safetensors")) return {};
  return WeightFiles(folder).tensors().contains("fc.weight") ? std::optional(DraftKind::eagle) : std::nullopt;
}

// vLLM numbers the layers that the streams enter. SGLang, under eagle_config, numbers those that they leave.
void read_taps(ConfigKeys& keys, const TransformerConfig& model, DraftConfig& config) {
  std::vector<double> taps = keys.numbers(kTapsKey);
  if (auto nested = keys.object({"eagle_config"}, "eagle_config")) {
    nested->only("use_aux_hidden_state", true);
    for (const char* name : {"layer_ids", "target_layer_ids"}) nested->only(name, nullptr);
    if (taps.empty())
      std::ranges::transform(nested->numbers(kTapsKey), std::back_inserter(taps),
                             [](double tap) { return tap + 1; });
  }
  const int64_t middle = model.layers / 2;
  if (taps.empty()) taps = {2, static_cast<double>(middle), static_cast<double>(model.layers - 3)};
  require(taps.size() <= 64, "{} has {} entries, and the limit is 64", kTapsKey, taps.size());
  for (const double tap : taps) {
    require(tap >= 0 && tap < static_cast<double>(model.layers),
            "the head reads the input of layer {}, but the model has {} layers", tap, model.layers);
    config.taps.push_back(static_cast<int64_t>(tap));
  }
}

// Returns the config, and how many tokens the head can guess.
std::pair<DraftConfig, int64_t> read_config(const Json& json, std::optional<DraftKind> kind,
                                            const TransformerConfig& model) {
  require(kind.has_value(), "this is no Medusa, EAGLE or EAGLE-3 head");
  ConfigKeys keys(json);
  const int64_t version = keys.whole({kVersionKey}).value_or(kVersion);
  require(version <= kVersion, "{} {} is from a newer Mantissa; this one reads up to {}", kVersionKey,
          version, kVersion);
  keys.only("quantization_config", nullptr);
  DraftConfig config{*kind, {}};
  if (kind == DraftKind::medusa) {
    config.block.width = keys.whole({"hidden_size"}).value_or(4096);
    config.block.vocab = keys.whole({"vocab_size"}).value_or(32001);
    config.depth = keys.whole({"num_heads"}).value_or(5);
    config.medusa_layers = keys.whole({"num_hidden_layers"}).value_or(1);
    keys.only("original_lm_head", false);
    require(std::min(config.depth, config.medusa_layers) >= 1 &&
                std::max(config.depth, config.medusa_layers) <= DraftConfig::kMostDepth,
            "num_heads and num_hidden_layers must be from 1 to {}", DraftConfig::kMostDepth);
  } else {
    config.block =
        read_llama_config(keys, Architecture::llama, {.reads_attention_bias = true, .reads_mlp_bias = true});
    config.block.validate();
    require(config.block.layers == 1, "num_hidden_layers = {} is not implemented; only 1 is",
            config.block.layers);
    for (const char* name : {"norm_before_residual", "norm_output"}) keys.only(name, false);
    keys.only("target_layer_ids", nullptr);
    if (kind == DraftKind::eagle3) read_taps(keys, model, config);
  }
  require(config.block.width == model.width && config.block.vocab == model.vocab,
          "the head is for a width of {} and a vocabulary of {}, but the model has {} and {}",
          config.block.width, config.block.vocab, model.width, model.vocab);
  const int64_t classes = keys.whole({"draft_vocab_size", "truncated_vocab_size"}).value_or(model.vocab);
  require(classes >= 1 && classes <= model.vocab && (kind != DraftKind::eagle || classes == model.vocab),
          "the head cannot guess among {} of the model's {} tokens", classes, model.vocab);
  return {config, classes};
}

// Medusa lists its tokens, and EAGLE-3 has each one's id less its place.
std::vector<int32_t> claim_vocabulary(const DraftConfig& config, int64_t classes, Unclaimed& unclaimed) {
  const bool is_medusa = config.kind == DraftKind::medusa;
  const char* name = is_medusa ? "token_map" : "d2t";
  unclaimed.drop("t2d");
  if (classes == config.block.vocab && !unclaimed.has(name)) return {};
  const Tensor stored = unclaimed.files()->read(unclaimed.claim(name, {classes}, "I64"));
  std::vector<int32_t> tokens(classes);
  for (int64_t index = 0; index < classes; ++index) {
    const uint64_t token = stored.data<uint64_t>()[index] + (is_medusa ? 0 : index);
    require(token < static_cast<uint64_t>(config.block.vocab), "entry {} of {} is outside the vocabulary",
            index, name);
    tokens[index] = static_cast<int32_t>(token);
  }
  return tokens;
}

std::unique_ptr<DraftHead> load(const Json& json, const std::filesystem::path& folder,
                                const TransformerConfig& model) {
  auto [config, classes] = read_config(json, kind_in(json, folder), model);
  const auto files = std::make_shared<const WeightFiles>(folder);
  Unclaimed unclaimed(files);
  config.vocabulary = claim_vocabulary(config, classes, unclaimed);
  config.has_bias = unclaimed.has("fc.bias") || unclaimed.has("blocks.0.layers.0.bias");
  config.has_embedding = unclaimed.has("embed_tokens.weight");
  std::unique_ptr<DraftHead> head = make_draft_head(config);
  std::map<Parameter*, std::vector<StoredTensor>> pieces;
  for (const DraftHead::StoredPart& part : head->stored_parts()) {
    const std::string name =
        unclaimed.has(part.name) ? part.name : replaced(part.name, "midlayer.", "layers.0.");
    pieces[part.parameter].push_back(
        unclaimed.claim(unclaimed.has(name) ? name : part.name, part.parameter->shape().with(0, part.rows)));
  }
  unclaimed.require_none_left();
  for (const auto& [parameter, stored] : pieces) {
    parameter->assign(
        made_whole([files, parts = stored, shape = parameter->shape()](const RandomStream& /*unused*/) {
          Tensor whole = Tensor::empty(shape);
          for (int64_t first = 0; const StoredTensor& part : parts)
            kernels::convert(files->read(part),
                             whole.slice(std::exchange(first, first + part.shape[0]), part.shape[0]));
          return whole;
        }));
  }
  return head;
}

Json write_config(const DraftConfig& config, DType dtype) {
  Json json;
  if (config.kind == DraftKind::medusa) {
    json = {{"architectures", {"MedusaModel"}},          {"model_type", "medusa"},
            {"hidden_size", config.block.width},         {"num_heads", config.depth},
            {"num_hidden_layers", config.medusa_layers}, {"truncated_vocab_size", config.classes()}};
  } else {
    json = write_llama_config(
        config.block, config.kind == DraftKind::eagle ? "LlamaForCausalLMEagle" : "LlamaForCausalLMEagle3");
    // SGLang knows the first name, and vLLM the second.
    if (config.kind == DraftKind::eagle) json["architectures"].push_back("EagleLlamaForCausalLM");
    json.update({{"model_type", "llama"}, {"tie_word_embeddings", false}});
  }
  if (config.kind == DraftKind::eagle3) {
    json.update({{"draft_vocab_size", config.classes()}, {kTapsKey, config.taps}});
    for (const int64_t tap : config.taps) json["eagle_config"][kTapsKey].push_back(tap - 1);
    json["eagle_config"]["use_aux_hidden_state"] = true;
  }
  json["dtype"] = json["torch_dtype"] = torch_name_of(dtype);
  json.update({{"vocab_size", config.block.vocab},

               {kVersionKey, kVersion}});
  return json;
}

void add_vocabulary(const DraftConfig& config, std::vector<TensorToWrite>& tensors) {
  const bool is_medusa = config.kind == DraftKind::medusa;
  if (config.kind == DraftKind::eagle || (is_medusa && config.vocabulary.empty())) return;
  Tensor entries = Tensor::empty({config.classes(), sizeof(int64_t)}, DType::u8),
         is_known = Tensor::zeros({config.block.vocab}, DType::u8);
  for (int64_t index = 0; index < config.classes(); ++index) {
    const int64_t token = config.vocabulary.empty() ? index : config.vocabulary[index];
    entries.data<int64_t>()[index] = token - (is_medusa ? 0 : index);
    is_known.data<uint8_t>()[token] = 1;
  }
  tensors.push_back(
      {{is_medusa ? "token_map" : "d2t", "I64", {config.classes()}}, [entries] { return entries; }});
  if (!is_medusa) tensors.push_back({{"t2d", "BOOL", is_known.shape()}, [is_known] { return is_known; }});
}

}  // namespace

bool holds_draft_head(const std::filesystem::path& folder) {
  return is_taken(folder / "config.json") &&
         kind_in(read_python_json_object(folder / "config.json"), folder).has_value();
}

std::unique_ptr<DraftHead> load_draft_head(const std::filesystem::path& folder,
                                           const TransformerConfig& model) {
  const Json json = read_python_json_object(folder / "config.json");
  try {
    return load(json, folder, model);
  } catch (const Error& error) {
    fail("the draft {} cannot be used: {}", folder, error.what());
  }
}

void save_draft_head(const Communicator& ranks, DraftHead& head, const std::filesystem::path& folder,
                     DType dtype) {
  std::vector<TensorToWrite> tensors;
  for (const DraftHead::StoredPart& part : head.stored_parts()) {
    tensors.push_back({{part.name, "F32", part.parameter->shape().with(0, part.rows)},
                       [part] { return part.parameter->gathered().slice(part.first, part.rows); }});
  }
  add_vocabulary(head.config, tensors);
  // SGLang's `fc` always has a bias, which would stay random, and vLLM's has none.
  if (const Shape shape{head.config.block.width};
      head.config.kind == DraftKind::eagle && !head.config.has_bias)
    tensors.push_back({{"fc.bias", "F32", shape}, [shape] { return Tensor::zeros(shape); }});
  write_weight_files(ranks, folder, tensors);
  // config.json is written last, so that a folder that has one is complete.
  if (ranks.rank() == 0)
    write_file(folder / "config.json", to_text(write_config(head.config, dtype), 2) + "\n");
  ranks.barrier();
}

}  // namespace mantissa
