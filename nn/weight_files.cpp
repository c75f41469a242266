#include "nn/weight_files.h"

#include <set>

#include "core/check.h"
#include "core/json.h"

namespace mantissa {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

}  // namespace

WeightFiles::WeightFiles(const std::filesystem::path& folder) : path_(folder / kSingleFile) {
  std::error_code absent;
  if (exists(path_, absent)) {
    open(path_);
  } else if (exists(folder / kIndexFile, absent)) {
    path_ = folder / kIndexFile;
    open_indexed();
  } else {
    fail("{} is missing, and so is {}{}", path_, kIndexFile,
         exists(folder / "pytorch_model.bin", absent)
             ? "; pytorch_model.bin is not read, so save the model again "
               "with save_pretrained"
             : "");
  }
}

void WeightFiles::open(const std::filesystem::path& file) {
  const SafetensorsReader& reader = readers_.emplace_back(file);
  for (const StoredTensor& tensor : reader.tensors()) {
    const auto [holder, is_new] = holders_.emplace(tensor.name, &reader);
    require(is_new, "the tensor {} is in both {} and {}", tensor.name, holder->second->path(), file);
    tensors_.emplace(tensor.name, tensor);
  }
}

void WeightFiles::open_indexed() {
  const Json index = read_json_object(path_);
  require(index.contains("weight_map") && index["weight_map"].is_object(), "{} has no weight_map", path_);
  std::set<std::filesystem::path> opened;
  for (const auto& [tensor, entry] : index["weight_map"].items()) {
    const std::filesystem::path file = entry.is_string() ? entry.get<std::string>() : "";
    require(file.has_filename() && file == file.filename(),
            "{}: the tensor {} is in {}, which is no file of this folder", path_, tensor, to_text(entry));
    if (opened.insert(file).second) open(path_.parent_path() / file);
    require(tensors_.contains(tensor), "{}: the tensor {} is missing from {}", path_, tensor, file);
  }
}

void write_weight_files(const std::filesystem::path& folder, const std::vector<StoredTensor>& tensors,
                        int64_t max_file_bytes, FunctionRef<Tensor(size_t)> content) {
  std::vector<std::vector<StoredTensor>> files;
  int64_t total_bytes = 0;
  for (int64_t room = 0; const StoredTensor& tensor : tensors) {
    if (tensor.bytes() > room) {
      files.emplace_back();
      room = max_file_bytes;
    }
    files.back().push_back(tensor);
    room -= tensor.bytes();
    total_bytes += tensor.bytes();
  }
  const bool single = files.size() == 1;
  Json index{{"metadata", {{"total_size", total_bytes}}}};
  for (size_t file = 0, first = 0; file < files.size(); first += files[file++].size()) {
    const std::string name =
        single ? kSingleFile : fmt::format("model-{:05}-of-{:05}.safetensors", file + 1, files.size());
    write_safetensors(folder / name, files[file], {{"format", "pt"}},
                      [&](size_t i) { return content(first + i); });
    for (const StoredTensor& tensor : files[file]) index["weight_map"][tensor.name] = name;
  }
  if (!single) write_file(folder / kIndexFile, to_text(index, 2) + "\n");
  // What an earlier save left in the other layout would be read in place of these.
  remove_path(folder / (single ? kIndexFile : kSingleFile));
}

}  // namespace mantissa
