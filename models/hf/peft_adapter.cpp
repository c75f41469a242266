#include "models/hf/peft_adapter.h"

#include <algorithm>
#include <array>

#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "kernels/elementwise.h"
#include "kernels/layout.h"
#include "models/family.h"

namespace mantissa {
namespace {

constexpr const char* kHead = "lm_head";
constexpr const char* kTokenRows = ".token_adapter.trainable_tokens_delta";

// The names under which a whole tensor may be stored, since PEFT wraps its module. A later one overrides an
// earlier.
std::array<std::string, 5> names_of_whole(const std::string& module, std::string_view tensor) {
  const auto inside = [&](const char* wrapper) { return fmt::format("{}{}.{}", module, wrapper, tensor); };
  return {inside(".original_module"), inside(".base_layer"), inside(".token_adapter.base_layer"), inside(""),
          inside(".modules_to_save")};
}

std::string embedding_of(const TransformerConfig& config) {
  return std::string(std::ranges::find(family_of(config.arch).modules, "token_embedding", &ModuleNames::own)
                         ->hugging_face[0]);
}

bool has_pair(const std::string& module, const Unclaimed& tensors) {
  return tensors.has(module + ".lora_A.weight") || tensors.has(module + ".lora_embedding_A");
}

// One `Adapter` has one rank and one scale, so a module's pair is padded with zeros and rescaled to fit.
void attach(Linear& layer, std::vector<ModuleChange>& changes, const WeightFiles& files) {
  AdapterOptions options{0, 0, changes.size() > 1};
  for (const ModuleChange& change : changes) {
    if (change.pair) options.rank = std::max(options.rank, change.pair->down.shape[0]);
    if (change.pair && options.scale == 0) options.scale = change.pair->scale;
  }
  if (options.rank == 0) return;
  require(!layer.adapter, "{} has an adapter already", layer.name());
  layer.adapter = std::make_unique<Adapter>(layer, options);
  for (size_t index = 0; Adapter::Pair & pair : layer.adapter->pairs) {
    // Without a pair in the file, a module's adapter stays zero.
    const std::optional<ModuleChange::Pair> stored = std::exchange(changes[index++].pair, {});
    if (!stored) continue;
    const int64_t rank = stored->down.shape[0];
    const Tensor down = Tensor::zeros(pair.down.weight.shape()), up = Tensor::zeros(pair.up.weight.shape());
    kernels::convert(files.read(stored->down), down.slice(0, rank));
    kernels::copy_along(1, rank, kernels::converted(files.read(stored->up), DType::fp32), 0, up, 0);
    pair.down.weight.assign(copy_of(down));
    pair.up.weight.assign(
        copy_of(stored->scale == options.scale
                    ? up
                    : (Var(up) * static_cast<float>(stored->scale / options.scale)).value()));
  }
}

void merge(const StoredParameter& stored, const std::vector<ModuleChange>& changes,
           const std::shared_ptr<const WeightFiles>& files) {
  if (std::ranges::all_of(changes, &ModuleChange::is_empty)) return;
  const bool is_replaced =
      std::ranges::all_of(changes, [](const ModuleChange& change) { return change.whole.has_value(); });
  const Initializer base = ParameterStorage::take_values(*stored.parameter);
  stored.parameter->assign(made_whole([=, shape = stored.parameter->shape(),
                                       modules = modules_of(stored)](const RandomStream& stream) {
    Tensor values = Tensor::empty(shape);
    if (!is_replaced) base(values.flat(), {stream});
    for (int64_t first = 0, index = 0; const StoredModule& module : modules)
      changes[index++].apply(*files, values.slice(std::exchange(first, first + module.rows), module.rows));
    return values;
  }));
}

}  // namespace

PeftAdapter::PeftAdapter(const std::filesystem::path& folder)
    : config_(folder / kAdapterConfigFile),
      files_(std::make_shared<WeightFiles>(folder, kAdapterWeightsStem)) {
  constexpr std::string_view kWrapper = "base_model.model.";
  require(!files_->tensors().empty(), "{} is empty: it has no tensors", files_->path());
  for (const auto& [name, tensor] : files_->tensors()) {
    const std::string bare = without_prefixes(name);
    if (bare.starts_with(kHead) || is_unused_tensor(name)) continue;
    const std::string before = name.substr(0, name.size() - bare.size());
    prefix_ = before.starts_with(kWrapper) ? before.substr(kWrapper.size()) : before;
  }
}

std::string PeftAdapter::spelled(const std::string& module) const {
  return module == kHead || !prefix_ ? module : *prefix_ + without_prefixes(module);
}

TransformerConfig PeftAdapter::adapted(TransformerConfig base) const {
  const Unclaimed tensors(files_);
  const std::string embedding = embedding_of(base);
  for (const std::string& module : {std::string(kHead), embedding}) {
    for (const std::string& name : names_of_whole(module, "weight")) {
      if (const StoredTensor* whole = tensors.find(name); whole != nullptr && whole->shape.rank() == 2)
        base.vocab = whole->shape[0];
    }
  }
  const auto has_own_values = [&](const std::string& module) {
    return has_pair(module, tensors) || config_.saves(spelled(module));
  };
  const std::vector<int64_t> head_tokens = config_.trained_tokens(kHead, false);
  const bool are_apart =
      has_own_values(embedding) || has_own_values(kHead) ||
      (!head_tokens.empty() && head_tokens != config_.trained_tokens(spelled(embedding), true));
  if (are_apart && (!config_.keeps_head_tied || config_.uses_dora || !has_own_values(embedding)))
    base.tied_head = false;
  base.validate();
  return base;
}

std::optional<StoredTensor> PeftAdapter::find_whole(const StoredPart& part, Unclaimed& unclaimed) const {
  std::optional<StoredTensor> whole;
  for (const std::string& name : names_of_whole(part.module(), part.name.substr(part.module().size() + 1))) {
    if (unclaimed.has(name)) whole = unclaimed.claim(name, part.shape);
  }
  return whole;
}

ModuleChange PeftAdapter::change_of(const StoredParameter& stored, const StoredPart& part,
                                    const TransformerConfig& config, Unclaimed& unclaimed) const {
  const std::string module = part.module(), name = spelled(module);
  ModuleChange change{.is_transposed = stored.transposed,
                      .is_embedding = stored.layer == nullptr,
                      .whole = find_whole(part, unclaimed)};
  if (part.name.ends_with(".bias") && config_.has_lora_bias && has_pair(module, unclaimed)) {
    change.added_bias = unclaimed.claim(module + ".lora_B.bias", part.shape);
    change.bias_scale = config_.scale_of(name);
  }
  if (part.shape.rank() != 2) return change;
  change.tokens = config_.trained_tokens(name, module == embedding_of(config));
  for (const int64_t token : change.tokens)
    require(token < part.shape[0], "trainable_token_indices has {}, but {} has only {} rows", token, name,
            part.shape[0]);
  if (!change.tokens.empty())
    change.token_rows = unclaimed.claim(module + kTokenRows, part.shape.with(0, std::ssize(change.tokens)));
  if (!has_pair(module, unclaimed)) return change;
  const bool has_inputs_first = stored.transposed || change.is_embedding;
  const int64_t inputs = part.shape[has_inputs_first ? 0 : 1], outputs = part.shape[has_inputs_first ? 1 : 0],
                rank = config_.rank_of(name);
  change.pair = {unclaimed.claim(module + (change.is_embedding ? ".lora_embedding_A" : ".lora_A.weight"),
                                 {rank, inputs}),
                 unclaimed.claim(module + (change.is_embedding ? ".lora_embedding_B" : ".lora_B.weight"),
                                 {outputs, rank}),
                 config_.scale_of(name)};
  require(!config_.has_lora_bias || (stored.layer != nullptr && stored.layer->bias),
          "lora_bias is not implemented for {}, which has no bias of its own", name);
  const std::string lengths = module + ".lora_magnitude_vector";
  if (config_.uses_dora)
    change.magnitudes =
        unclaimed.claim(unclaimed.has(lengths + ".weight") ? lengths + ".weight" : lengths, {outputs});
  return change;
}

void PeftAdapter::require_complete(const StoredParameter& stored, const StoredPart& part,
                                   const ModuleChange& change, const Unclaimed& unclaimed) const {
  const std::string name = spelled(part.module());
  const bool is_trained_bias = part.name.ends_with(".bias") &&
                               (config_.trained_biases == "all" || (config_.trained_biases == "lora_only" &&
                                                                    has_pair(part.module(), unclaimed)));
  require(change.whole || (!config_.saves(name) && !is_trained_bias),
          "{}: {} is missing, although {} says that it was trained", files_->path(), part.name,
          is_trained_bias ? "bias" : "modules_to_save");
  if (part.shape.rank() != 2) return;
  const std::optional<bool> is_target = config_.targets(name, stored.block, stored.block >= 0);
  require(change.pair || is_target != true,
          "{}: the LoRA weights of {} are missing, although target_modules names it", files_->path(), name);
  require(!change.pair || is_target != false || (config_.keeps_head_tied && stored.block < 0),
          "{} has LoRA weights for {}, which target_modules does not name", files_->path(), name);
}

// In a tied base the two modules read one tensor, so whatever replaces that, or some rows of it, reaches
// both.
void PeftAdapter::share_between_tied(ModuleChange& embedding, ModuleChange& head,
                                     const std::string& embedding_name) const {
  if (!head.whole && !config_.saves(spelled(embedding_name))) head.whole = embedding.whole;
  if (!embedding.whole && !config_.saves(kHead)) embedding.whole = head.whole;
  if (head.tokens.empty() && !config_.saves(kHead))
    std::tie(head.tokens, head.token_rows) = std::tie(embedding.tokens, embedding.token_rows);
}

void PeftAdapter::apply(LanguageModel& model, const TransformerConfig& base, bool merges) const {
  const TransformerConfig& config = model.config();
  const std::vector<StoredParameter> parameters = stored_parameters(model);
  Unclaimed unclaimed(files_);
  std::vector<std::vector<ModuleChange>> changes;
  for (const StoredParameter& stored : parameters) {
    std::vector<ModuleChange>& own = changes.emplace_back();
    for (const StoredPart& part : stored.parts) own.push_back(change_of(stored, part, config, unclaimed));
  }
  // The token embedding is the first parameter, and an untied head the last. A tied head's tensors repeat the
  // embedding's.
  ModuleChange& embedding = changes.front()[0];
  ModuleChange tied_head;
  if (config.is_tied()) {
    tied_head.whole = find_whole({kHeadName, parameters.front().parameter->shape()}, unclaimed);
    for (const char* repeated : {".lora_A.weight", ".lora_B.weight"})
      unclaimed.drop(std::string(kHead) + repeated);
  }
  if (base.is_tied()) unclaimed.drop(std::string(kHead) + kTokenRows);
  unclaimed.require_none_left();
  for (size_t index = 0; index < parameters.size(); ++index) {
    for (size_t part = 0; part < changes[index].size(); ++part)
      require_complete(parameters[index], parameters[index].parts[part], changes[index][part], unclaimed);
  }
  ModuleChange& head = config.is_tied() ? tied_head : changes.back()[0];
  require(!config.is_tied() || config_.keeps_head_tied || config_.targets(kHead, -1, false) != true,
          "{}: the LoRA weights of {} are missing, although target_modules names it", files_->path(), kHead);
  if (base.is_tied()) share_between_tied(embedding, head, embedding_of(config));
  require(config.vocab == base.vocab || (embedding.whole && (head.whole || config.is_tied())),
          "{} has {} tokens where the base has {}, so it needs both the whole embedding and the whole head, "
          "but one is missing",
          files_->path(), config.vocab, base.vocab);
  for (size_t index = 0; index < parameters.size(); ++index) {
    const StoredParameter& stored = parameters[index];
    if (!merges && !config_.uses_dora && stored.layer != nullptr && stored.block >= 0)
      attach(*stored.layer, changes[index], *files_);
    merge(stored, changes[index], files_);
  }
}

}  // namespace mantissa
