#include "models/model_folder.h"

#include <algorithm>

#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "models/family.h"
#include "models/hf/config_json.h"
#include "models/hf/load_weights.h"
#include "models/hf/peft_adapter.h"
#include "models/hf/qat_scales.h"
#include "precision/fixed_grid.h"
#include "tokenizer/text_format.h"

namespace mantissa {
namespace {

constexpr const char* kGenerationFile = "generation_config.json";

// A model without values yet, whose parameters know where theirs come from.
std::unique_ptr<LanguageModel> sources_in(const ModelFolder& folder) {
  std::unique_ptr<LanguageModel> model = make_language_model(folder.config());
  folder.load_into(*model);
  return model;
}

// `to` may have another vocabulary, and a head of its own where `from` has a tied one.
void pass_on(LanguageModel& from, LanguageModel& to) {
  const std::vector<StoredParameter> sources = stored_parameters(from), targets = stored_parameters(to);
  for (size_t index = 0; index < targets.size(); ++index) {
    Parameter &source = *sources[index < sources.size() ? index : 0].parameter,
              &target = *targets[index].parameter;
    if (source.shape() == target.shape()) ParameterStorage::pass_on(source, target);
  }
  const std::vector<DecoderLayer*> layers = from.layers();
  for (size_t index = 0; DecoderLayer * layer : to.layers())
    layer->kv_rounding = layers[index++]->kv_rounding;
}

}  // namespace

ModelFolder::ModelFolder(const std::filesystem::path& path) : path_(path) {
  std::error_code absent;
  require(is_directory(path, absent),
          "{} is not a folder; a model is a folder with config.json and model.safetensors", path);
  require(exists(path / "config.json", absent) || !exists(path / "adapter_config.json", absent),
          "{} holds an adapter, not a model; name its base model, and give this folder to `adapter`", path);
  require(exists(path / "config.json", absent) || !exists(path / "model" / "config.json", absent),
          "{} is a run's folder; its model is {}", path, path / "model");
  ParsedConfig parsed = read_config_json(path / "config.json");
  config_ = parsed.config;
  notes_ = std::move(parsed.notes);
  training_notes_ = std::move(parsed.training_notes);
  packing_ = std::move(parsed.packing);
  qat_formats_ = std::move(parsed.qat_formats);
  has_qat_scales_ = parsed.has_qat_scales;
  reads_bytes_ = parsed.reads_bytes;
  extras_.settings = std::move(parsed.other_settings);
  weights_ = std::make_shared<WeightFiles>(path);
  // Check the layer count before a model is built, because even an unallocated layer takes memory.
  require(config_.layers <= std::ssize(weights_->tensors()),
          "{} has only {} tensors, but config.json calls for {} layers", weights_->path(),
          weights_->tensors().size(), config_.layers);
  // The same for experts, which may be stacked in two tensors, and so are judged by their bytes.
  require(config_.layers_with_experts() * config_.experts.count <= weight_bytes() / (2 * config_.width),
          "{} is too small for the {} experts in each layer that config.json calls for", weights_->path(),
          config_.experts.count);
  extras_.files = companion_files(path);
  if (!is_taken(path / kAdapterConfigFile)) return;
  *this = adapted(path, true);
  notes_.emplace_back("the folder also holds an adapter, which is merged into the weights");
}

ModelFolder::ModelFolder(std::filesystem::path path, const TransformerConfig& config,
                         LayerFormats qat_formats, const ModelFolder* base,
                         std::function<void(LanguageModel&)> load)
    : path_(std::move(path)), config_(config), qat_formats_(std::move(qat_formats)), load_(std::move(load)) {
  if (base == nullptr) return;
  tokenizer_folder_ = base->tokenizer_folder_;
  extras_ = base->extras_;
  notes_ = base->notes_;
  reads_bytes_ = base->reads_bytes_;
  has_qat_scales_ = base->has_qat_scales_ && !qat_formats_.empty();
}

ModelFolder ModelFolder::with_tokenizer(const std::filesystem::path& path, TransformerConfig config,
                                        bool keeps_vocab) {
  const std::filesystem::path folder =
      path.filename() == "tokenizer.json" ? absolute(path).parent_path() : path;
  const Tokenizer tokenizer = Tokenizer::of_folder(folder);
  require(tokenizer.tables() != nullptr,
          "`tokenizer` {} is not a folder with a tokenizer.json; download a hub's model first, as with hf "
          "download",
          path);
  require(!keeps_vocab || config.vocab >= tokenizer.size(),
          "`vocab` {} is smaller than the {} tokens of `tokenizer`; leave it out", config.vocab,
          tokenizer.size());
  if (!keeps_vocab) config.vocab = tokenizer.size();
  ModelFolder made(folder, config, {}, nullptr, [](LanguageModel& /*model*/) {});
  made.tokenizer_ = tokenizer;

  made.extras_.files = companion_files(folder);
  if (is_taken(folder / "config.json"))
    made.extras_.settings = to_text(read_python_json_object(folder / "config.json"));
  // Of the other model's config, only these two tokens belong to the tokenizer.
  const TextFormat text(tokenizer, made.extras_.files, made.start_token(), made.end_tokens());
  made.extras_.settings =
      to_text({{"bos_token_id", text.start_token ? Json(*text.start_token) : Json()},
               {"eos_token_id", text.end_tokens.empty() ? Json() : Json(text.end_tokens[0])}});
  return made;
}

ModelFolder ModelFolder::adapted(const std::filesystem::path& adapter, bool merges) const {
  const auto changes = std::make_shared<const PeftAdapter>(adapter);
  ModelFolder made = *this;
  made.config_ = changes->adapted(config_);
  made.has_adapter_ = true;
  made.qat_formats_ = {};
  if (adapter != path_) made.adopt_tokenizer(adapter);
  made.load_ = [base = *this, changes, merges](LanguageModel& model) {
    pass_on(*sources_in(base), model);
    if (!merges) model.freeze();
    changes->apply(model, base.config_, merges);
  };
  return made;
}

// Tuning often adds tokens, a chat template or another end token.
void ModelFolder::adopt_tokenizer(const std::filesystem::path& adapter) {
  CompanionFiles own = companion_files(adapter);
  if (own.empty()) return;
  const bool has_templates = !chat_templates_in(own).empty(), replaces_all = has_vocabulary(own);
  const auto templates = chat_templates_in(extras_.files);
  std::erase_if(extras_.files, [&](const auto& file) {
    return file.first != kGenerationFile &&
           (replaces_all || (has_templates && file.first.find("chat_template") != std::string::npos));
  });
  own.merge(extras_.files);
  extras_.files = std::move(own);
  if (chat_templates_in(extras_.files).empty()) {
    for (const auto& [name, text] : templates)
      extras_.files[name == "default" ? kChatTemplateFile
                                      : fmt::format("{}/{}.jinja", kNamedTemplatesFolder, name)] = text;
  }
  tokenizer_folder_ = adapter;
  tokenizer_ = {};
  const std::vector<int32_t> ends = end_tokens();
  const TextFormat text(tokenizer_.emplace(tokenizer()), extras_.files, start_token(), ends);
  if (text.end_tokens.size() <= ends.size()) return;
  Json generation = settings_in(extras_.files, kGenerationFile);
  generation["eos_token_id"] = text.end_tokens;
  extras_.files[kGenerationFile] = to_text(generation, 2) + "\n";
}

ModelFolder ModelFolder::unpacked() const {
  if (!is_quantized()) return *this;
  ModelFolder made = *this;
  made.packing_ = nullptr;
  made.has_qat_scales_ = true;
  made.load_ = [base = *this](LanguageModel& model) {
    const std::unique_ptr<LanguageModel> packed = sources_in(base);
    const std::vector<StoredParameter> sources = stored_parameters(*packed);
    for (size_t index = 0; const StoredParameter& target : stored_parameters(model)) {
      Parameter& source = *sources[index++].parameter;
      if (const auto& read = ParameterStorage::packed_source(source); read && target.layer != nullptr) {
        if (const PackedWeight weight = read(); weight.is_one_matrix())
          ParameterStorage::set_grid(*target.parameter, std::make_shared<FixedGrid>(weight.pieces[0].matrix));
      }
      target.parameter->assign(ParameterStorage::take_values(source));
    }
  };
  return made;
}

bool is_model_file(const std::filesystem::path& name) {
  return name == "config.json" || name == kQatScalesFile || is_companion_file(name) ||
         (name.native().starts_with("model") && name.native().find(".safetensors") != std::string::npos);
}

bool ModelFolder::has_tokenizer() const { return has_vocabulary(extras_.files); }

Tokenizer ModelFolder::tokenizer() const {
  if (tokenizer_) return *tokenizer_;
  Json settings = extras_.settings.empty() ? Json::object() : Json::parse(extras_.settings);
  settings["model_type"] = family_of(config_.arch).model_types[0];
  return tokenizer_of(extras_.files, settings, tokenizer_folder_);
}

bool ModelFolder::takes_text() const {
  // Models of bytes often have some spare rows, or special tokens.
  constexpr int64_t kMostForBytes = 512;
  const bool has_other_files = extras_.files.contains("tokenizer.model") ||
                               extras_.files.contains("vocab.json") || extras_.files.contains("merges.txt");
  return has_tokenizer() || (!has_other_files && (reads_bytes_ || config_.vocab <= kMostForBytes));
}

std::vector<int32_t> ModelFolder::end_tokens() const {
  return tokens_named("eos", family_of(config_.arch).end_token);
}

std::optional<int32_t> ModelFolder::start_token() const {
  const std::vector<int32_t> tokens = tokens_named("bos", family_of(config_.arch).start_token);
  return tokens.empty() ? std::nullopt : std::optional(tokens[0]);
}

std::vector<int32_t> ModelFolder::tokens_named(const std::string& side,
                                               std::optional<int32_t> otherwise) const {
  const std::string key = side + "_token_id";
  Json named = settings_in(extras_.files, kGenerationFile).value(key, Json());
  if (named.is_null() && !extras_.settings.empty()) {
    const bool has_default =
        otherwise && weights_ && !special_tokens_in(extras_.files).contains(side + "_token");
    named = Json::parse(extras_.settings)
                .value(key, has_default ? Json(static_cast<uint32_t>(*otherwise)) : Json());
  }
  std::vector<int32_t> tokens;
  for (const Json& token : named) {
    if (token.is_number_unsigned() && token < config_.vocab) tokens.push_back(token.get<int32_t>());
  }
  return tokens;
}

DType ModelFolder::stored_dtype() const {
  if (!weights_) return DType::fp32;
  std::pair largest(int64_t{0}, DType::fp32);
  for (const auto& [name, tensor] : weights_->tensors()) {
    if (const auto dtype = tensor.floating_dtype(); dtype && !is_unused_tensor(name))
      largest = std::max(largest, {tensor.shape.elements(), *dtype});
  }
  return largest.second;
}

int64_t ModelFolder::weight_bytes() const {
  if (!weights_) return size_of(DType::fp32) * static_cast<int64_t>(config_.parameter_count());
  int64_t bytes = 0;
  for (const auto& [name, tensor] : weights_->tensors()) bytes += is_unused_tensor(name) ? 0 : tensor.bytes();
  return bytes;
}

void ModelFolder::load_into(LanguageModel& model) const {
  if (load_) return load_(model);
  load_stored_weights(model, weights_, packing_.get());
  if (has_qat_scales_) load_qat_scales(model, qat_formats_, path_);
}

}  // namespace mantissa
