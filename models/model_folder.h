#pragma once

// Hugging Face model folders: config.json, and weights in one safetensors file or several.

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "models/layer_formats.h"
#include "models/transformer.h"
#include "tokenizer/tokenizer.h"

namespace mantissa {

class Communicator;  // a `World` converts to this

class PackedLayout;
class WeightFiles;

// What a folder holds besides the model. It is carried over to the folder that the model is saved in.
struct FolderExtras {
  // The keys of config.json that do not affect the maths, as a JSON object.
  std::string settings;
  // The contents of the tokenizer files, chat templates and generation_config.json, by their paths in the
  // folder.
  std::map<std::string, std::string> files;
};

// The constructor checks the config and the weight files' headers. No weight is read until it is needed. An
// adapter that lies in the folder is merged into the weights.
class ModelFolder {
 public:
  explicit ModelFolder(const std::filesystem::path& path);
  // Presents FP32 weights that are stored in another way, such as a checkpoint's, which `load` assigns. The
  // tokenizer and the extras are those of `base`, the folder that the model was trained from, if there is
  // one.
  ModelFolder(std::filesystem::path path, const TransformerConfig& config, LayerFormats qat_formats,
              const ModelFolder* base, std::function<void(LanguageModel&)> load);

  // Stands for a new model, which has no weights yet, with the tokenizer files in `path`. Its vocabulary is
  // the tokenizer's, or the config's if that is larger and `keeps_vocab`.
  static ModelFolder with_tokenizer(const std::filesystem::path& path, TransformerConfig config,
                                    bool keeps_vocab);

  // This model with a PEFT adapter applied, as in `load_adapter`, and with the adapter's tokenizer if it has
  // one.
  ModelFolder with_adapter(const std::filesystem::path& adapter) const { return adapted(adapter, false); }
  // This model with its packed layers dequantised, so that they can be trained. Quantisation-aware training
  // keeps their scales, and so starts from exactly the packed model.
  ModelFolder unpacked() const;

  const std::filesystem::path& path() const { return path_; }
  const TransformerConfig& config() const { return config_; }
  const FolderExtras& extras() const { return extras_; }
  bool has_tokenizer() const;
  // As in `Tokenizer::of_folder`. Throws if the files are unusable. Without any, each byte is a token.
  Tokenizer tokenizer() const;
  // Whether text has a meaning for the model: it has a tokenizer, or else it is a model of bytes.
  bool takes_text() const;
  // The end-of-text and start-of-text tokens, from generation_config.json or else from config.json. If
  // neither they nor the tokenizer's settings name one, it is the family's default.
  std::vector<int32_t> end_tokens() const;
  std::optional<int32_t> start_token() const;
  // Whether the linear layers are stored packed. Such layers stay packed in memory, and are frozen.
  bool is_quantized() const { return packing_ != nullptr; }
  // The formats that quantisation-aware training prepared the model for, if any.
  const LayerFormats& qat_formats() const { return qat_formats_; }
  // Whether some layers have scales that quantisation-aware training keeps fixed.
  bool has_qat_scales() const { return has_qat_scales_; }
  bool has_adapter() const { return has_adapter_; }

  // The dtype of the largest floating-point tensor.
  DType stored_dtype() const;
  int64_t weight_bytes() const;
  // Notes for the user about settings and files that are not applied.
  const std::vector<std::string>& notes() const { return notes_; }
  // Notes about unapplied settings that matter only in training.
  const std::vector<std::string>& training_notes() const { return training_notes_; }

  // Assigns every parameter. Throws if a tensor is missing, is left over or has the wrong shape.
  void load_into(LanguageModel& model) const;

 private:
  ModelFolder adapted(const std::filesystem::path& adapter, bool merges) const;
  void adopt_tokenizer(const std::filesystem::path& adapter);
  std::vector<int32_t> tokens_named(const std::string& side, std::optional<int32_t> otherwise) const;

  std::filesystem::path path_, tokenizer_folder_ = path_;
  TransformerConfig config_;
  std::shared_ptr<const PackedLayout> packing_;
  bool has_qat_scales_ = false, has_adapter_ = false, reads_bytes_ = true;
  LayerFormats qat_formats_;
  FolderExtras extras_;
  std::vector<std::string> notes_, training_notes_;
  std::shared_ptr<const WeightFiles> weights_;
  std::optional<Tokenizer> tokenizer_;        // if it has been read already
  std::function<void(LanguageModel&)> load_;  // if set, this is used instead of the weight files
};

// Whether `save_model` may write a file of this name.
bool is_model_file(const std::filesystem::path& name);

struct SaveOptions {
  DType dtype = DType::fp32;
  int64_t max_file_bytes = INT64_MAX;  // larger models are split into several files, with an index
  FolderExtras extras{};
  bool unpack = false;         // dequantise packed layers and write them as `dtype`
  LayerFormats qat_formats{};  // recorded in config.json for `mantissa quantize`
};

// Writes a folder that `transformers` can load. Adapters are merged into their layers, and the other packed
// layers are stored in compressed-tensors' layout. All ranks must call it; rank 0 writes the files, and holds
// one whole matrix at a time.
void save_model(const Communicator& ranks, LanguageModel& model, const std::filesystem::path& folder,
                const SaveOptions& options = {});
// Saves from a single rank. The model must be neither sharded nor split by tensor parallelism.
void save_model(LanguageModel& model, const std::filesystem::path& folder, const SaveOptions& options = {});

}  // namespace mantissa
