#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "core/shape.h"
#include "quant/gguf/block_types.h"

namespace mantissa::gguf {

// The key-value pairs in a GGUF file's header.
class Metadata {
 public:
  void add(std::string_view key, int64_t value);  // stored as a uint32
  void add(std::string_view key, float value);
  void add_flag(std::string_view key, bool value);
  void add(std::string_view key, std::string_view text);
  void add(std::string_view key, const std::vector<std::string>& texts);
  void add(std::string_view key, const std::vector<int32_t>& numbers);
  void add(std::string_view key, const std::vector<float>& numbers);

  int64_t count() const { return count_; }
  const std::string& bytes() const { return bytes_; }

 private:
  void start(std::string_view key, uint32_t type);

  std::string bytes_;
  int64_t count_ = 0;
};

struct TensorEntry {
  std::string name;
  Shape shape;
  Type type;
  std::function<std::string()> content{};

  int64_t bytes() const { return shape.elements() / describe(type).values * describe(type).bytes; }
};

// Writes a GGUF version 3 file atomically, and returns its size. It holds one tensor's content at a time.
int64_t write_container(const std::filesystem::path& path, const Metadata& metadata,
                        const std::vector<TensorEntry>& tensors);

}  // namespace mantissa::gguf
