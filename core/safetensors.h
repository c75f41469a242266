#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/files.h"
#include "core/function_ref.h"
#include "core/tensor.h"

namespace mantissa {

// A tensor as a safetensors header describes it.
struct StoredTensor {
  std::string name;
  std::string type = "F32";  // the file's spelling: "BF16", "I64" and so on
  Shape shape;

  // The dtype of "F32", "BF16" and "F16".
  std::optional<DType> floating_dtype() const;
  int64_t bytes() const;
};

std::string stored_type_of(DType floating_dtype);

using Metadata = std::map<std::string, std::string>;

// Checks the whole header against the file's size on opening, and reads tensors only when asked.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  const std::vector<StoredTensor>& tensors() const { return tensors_; }  // by name
  const Metadata& metadata() const { return metadata_; }

  // A floating tensor in its own dtype and shape, and any other as its bytes.
  Tensor read(const StoredTensor& tensor) const;
  // Some elements of a floating tensor, flat.
  Tensor read(const StoredTensor& tensor, int64_t first, int64_t count) const;

 private:
  File file_;
  std::vector<StoredTensor> tensors_;
  std::map<std::string, int64_t> offsets_;
  Metadata metadata_;
};

// Writes atomically, one tensor at a time. `content` takes an index in `tensors` and how many of its bytes
// are written, and gives the rest or a stretch of it.
void write_safetensors(const std::filesystem::path& path, const std::vector<StoredTensor>& tensors,
                       const Metadata& metadata, FunctionRef<Tensor(size_t, int64_t)> content);

}  // namespace mantissa
