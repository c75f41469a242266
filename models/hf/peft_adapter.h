#pragma once

#include "models/hf/adapter_config.h"
#include "models/hf/module_change.h"
#include "models/hf/tensor_names.h"
#include "models/hf/unclaimed.h"

namespace mantissa {

// An adapter's folder, as PEFT writes it.
class PeftAdapter {
 public:
  explicit PeftAdapter(const std::filesystem::path& folder);

  // The adapter may add tokens, and may untie the head by changing it or the embedding alone.
  TransformerConfig adapted(TransformerConfig base) const;

  // `model` has the config `adapted(base)`, and the base's values wherever they fit. The LoRA pairs of the
  // blocks' linear layers become `Adapter`s, unless it `merges` or they are DoRA's. All else goes into the
  // weights, which unpacks the layers that it changes.
  void apply(LanguageModel& model, const TransformerConfig& base, bool merges) const;

 private:
  // The module's name as PEFT knew it, which depends on the class that held the model.
  std::string spelled(const std::string& module) const;
  std::optional<StoredTensor> find_whole(const StoredPart& part, Unclaimed& unclaimed) const;
  ModuleChange change_of(const StoredParameter& stored, const StoredPart& part,
                         const TransformerConfig& config, Unclaimed& unclaimed) const;
  // Throws if the file lacks something that the config says was trained, or has a pair that it does not
  // target.
  void require_complete(const StoredParameter& stored, const StoredPart& part, const ModuleChange& change,
                        const Unclaimed& unclaimed) const;
  void share_between_tied(ModuleChange& embedding, ModuleChange& head,
                          const std::string& embedding_name) const;

  AdapterConfig config_;
  std::shared_ptr<const WeightFiles> files_;
  std::optional<std::string> prefix_;
};

}  // namespace mantissa
