#include "models/hf/adapter_config.h"

#include <cmath>
#include <set>

#include "core/check.h"
#include "core/files.h"
#include "core/text.h"
#include "models/hf/tensor_names.h"

namespace mantissa {
namespace {

void refuse_variants(const Json& rest) {
  // PEFT enables its variants of LoRA through keys named use_* or *_config.
  const std::set<std::string> harmless{"eva_config", "megatron_config"};
  const std::set<std::string> others{"layer_replication", "target_parameters", "alora_invocation_tokens"};
  for (const auto& [name, value] : rest.items()) {
    const bool is_variant =
        others.contains(name) ||
        (!harmless.contains(name) && (name.starts_with("use_") || name.ends_with("_config")));
    require(!is_variant || value.empty() || value == false, "{:.80} is not implemented", name);
  }
  // These initialisation methods also change the base model's weights, which the folder does not hold.
  const std::string start = lower_case(to_text(rest.value("init_lora_weights", Json(true))));
  for (const char* method : {"pissa", "olora", "corda", "loftq", "astra", "lora_ga"})
    require(start.find(method) == std::string::npos, "init_lora_weights = {:.40} is not implemented", start);
}

bool ends_in(const std::string& module, const std::string& ending) {
  return without_prefixes(module) == without_prefixes(ending) || module.ends_with("." + ending);
}

}  // namespace

AdapterConfig::Modules::Modules(const Json& value, const char* key) {
  if (value.is_string()) {
    pattern.emplace(fmt::format("^(?:{})$", value.get<std::string>()));
  } else {
    endings = ConfigKeys(Json{{key, value}}).texts(key);
  }
}

bool AdapterConfig::Modules::contains(const std::string& module) const {
  return pattern ? pattern->find(module, 0).has_value()
                 : std::ranges::any_of(endings,
                                       [&](const std::string& ending) { return ends_in(module, ending); });
}

bool AdapterConfig::Modules::contains_or_holds(std::string module) const {
  while (!contains(module) && module.find('.') != std::string::npos) module.erase(module.rfind('.'));
  return contains(module);
}

double AdapterConfig::ByModule::of(const std::string& module) const {
  const auto found = std::ranges::find_if(
      exceptions, [&](const auto& entry) { return entry.first.find(module, 0).has_value(); });
  return found != exceptions.end() ? found->second : usual;
}

AdapterConfig::AdapterConfig(const std::filesystem::path& path) {
  const std::string text = read_file(path, kMaxJsonBytes);
  ConfigKeys keys(parse_json_object(text, path));
  try {
    read(std::move(keys), text);
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

void AdapterConfig::read(ConfigKeys keys, const std::string& text) {
  keys.only("peft_type", "LORA");
  keys.only("task_type", "CAUSAL_LM");
  uses_dora = keys.flag({"use_dora"}).value_or(false);
  is_rank_stabilised_ = keys.flag({"use_rslora"}).value_or(false);
  has_lora_bias = keys.flag({"lora_bias"}).value_or(false);
  keeps_head_tied = keys.flag({"ensure_weight_tying"}).value_or(false);
  trained_biases = keys.text({"bias"}).value_or("none");
  require(trained_biases == "none" || trained_biases == "all" || trained_biases == "lora_only",
          "bias = {:.40} is not implemented", trained_biases);
  refuse_variants(keys.rest());
  const auto value = [&](const char* key) { return keys.rest().value(key, Json()); };
  target_value_ = value("target_modules");
  targets_ = {target_value_, "target_modules"};
  excluded_ = {value("exclude_modules"), "exclude_modules"};
  saved_ = {value("modules_to_save"), "modules_to_save"};
  blocks_ = value("layers_to_transform");
  tokens_ = value("trainable_token_indices");
  ranks_.usual = static_cast<double>(keys.whole({"r"}).value_or(8));
  alphas_.usual = keys.number({"lora_alpha"}).value_or(8);
  // The patterns' order matters, and `Json` sorts its keys.
  const auto in_order = nlohmann::ordered_json::parse(text);
  for (const auto& [key, values] : {std::pair("rank_pattern", &ranks_), {"alpha_pattern", &alphas_}}) {
    if (!keys.object({key}, key)) continue;
    for (const auto& [expression, number] : in_order[key].items()) {
      require(number.is_number(), "{} must map patterns to numbers", key);
      values->exceptions.emplace_back(Pattern(fmt::format(R"(^(.*\.)?({})$)", expression)),
                                      number.get<double>());
    }
  }
}

std::optional<bool> AdapterConfig::targets(const std::string& module, int64_t block,
                                           bool is_block_linear) const {
  if (target_value_.is_null()) return {};
  if (excluded_.contains(module) || saves(module)) return false;
  if (target_value_ == "all-linear") return is_block_linear;
  const bool is_named_in_full = std::ranges::count(targets_.endings, module) > 0;
  return targets_.contains(module) &&
         (blocks_.empty() || is_named_in_full || std::ranges::count(blocks_, Json(block)) > 0);
}

int64_t AdapterConfig::rank_of(const std::string& module) const {
  const double rank = ranks_.of(module);
  require(rank >= 1 && rank <= kMaxAdapterRank && rank == std::trunc(rank),
          "{}: r must be from 1 to {}, not {}", kAdapterConfigFile, kMaxAdapterRank, rank);
  return static_cast<int64_t>(rank);
}

double AdapterConfig::scale_of(const std::string& module) const {
  return alphas_.of(module) / std::pow(rank_of(module), is_rank_stabilised_ ? 0.5 : 1);
}

std::vector<int64_t> AdapterConfig::trained_tokens(const std::string& module, bool is_input_embedding) const {
  Json listed = is_input_embedding && !tokens_.is_object() ? tokens_ : Json();
  for (const auto& [name, indices] : tokens_.items()) {
    if (tokens_.is_object() && ends_in(module, name)) listed = indices;
  }
  std::vector<int64_t> tokens;
  for (const Json& token : listed) {
    require(token.is_number_unsigned() && token <= INT32_MAX,
            "{}: trainable_token_indices must list tokens' ids", kAdapterConfigFile);
    tokens.push_back(token.get<int64_t>());
  }
  return tokens;
}

}  // namespace mantissa
