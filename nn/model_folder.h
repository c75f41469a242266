#pragma once

// Hugging Face model folders: config.json, and weights in one safetensors file or several.

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/communicator.h"
#include "nn/transformer.h"

namespace mantissa {

class WeightFiles;

// What a folder holds beside the model, to be handed on to the folder that is saved.
struct FolderExtras {
  std::string settings;                      // a JSON object: the keys of config.json that touch no maths
  std::map<std::string, std::string> files;  // the tokenizer's and generation's, by name
};

// Opening checks the config and the weights' headers. No weight is read until it is needed.
class ModelFolder {
 public:
  explicit ModelFolder(const std::filesystem::path& path);

  const TransformerConfig& config() const { return config_; }
  const FolderExtras& extras() const { return extras_; }
  bool has_tokenizer() const { return extras_.files.contains("tokenizer.json"); }
  // What the user should know about settings and files that are not applied.
  const std::vector<std::string>& notes() const { return notes_; }

  // Assigns every parameter. A tensor that is missing, left over or of another shape is an error.
  void load_into(Transformer& model) const;

 private:
  TransformerConfig config_;
  FolderExtras extras_;
  std::vector<std::string> notes_;
  std::shared_ptr<const WeightFiles> weights_;
};

struct SaveOptions {
  DType dtype = DType::fp32;
  int64_t max_file_bytes = INT64_MAX;  // weights beyond this go to several files, with an index
  FolderExtras extras{};
};

// Writes a folder that `transformers` loads. All ranks call it; the first writes, and holds one matrix at a
// time.
void save_model(const Communicator& ranks, Transformer& model, const std::filesystem::path& folder,
                const SaveOptions& options = {});
// The same on one rank, for a model that is neither sharded nor split.
void save_model(Transformer& model, const std::filesystem::path& folder, const SaveOptions& options = {});

}  // namespace mantissa
