#pragma once

#include <deque>

#include <map>
#include "core/safetensors.h"

namespace mantissa {

// A folder's model.safetensors, or the files that its model.safetensors.index.json names.
class WeightFiles : Pinned {
 public:
  explicit WeightFiles(const std::filesystem::path& folder);

  // The single file or the index, for messages.
  const std::filesystem::path& path() const { return path_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  Tensor read(const StoredTensor& tensor) const { return holders_.at(tensor.name)->read(tensor); }

 private:
  void open(const std::filesystem::path& file);
  void open_indexed();

  std::filesystem::path path_;
  std::deque<SafetensorsReader> readers_;
  std::map<std::string, StoredTensor> tensors_;
  std::map<std::string, const SafetensorsReader*> holders_;
};

// A tensor larger than `max_file_bytes` gets a file of its own.
void write_weight_files(const std::filesystem::path& folder, const std::vector<StoredTensor>& tensors,
                        int64_t max_file_bytes, FunctionRef<Tensor(size_t)> content);

}  // namespace mantissa
