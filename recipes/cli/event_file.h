#pragma once

#include <initializer_list>
#include <utility>

#include "core/files.h"

namespace mantissa::cli {

// Scalars for TensorBoard, which may read the file while it grows.
class EventFile {
 public:
  explicit EventFile(const std::filesystem::path& folder);

  void add(int64_t step, std::initializer_list<std::pair<const char*, double>> scalars);
  void finish() { file_.finish(); }

 private:
  void append_record(const std::string& payload);

  File file_;
};

}  // namespace mantissa::cli
