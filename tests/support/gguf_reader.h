#pragma once

#include <map>

#include "tests/support/workspace.h"

namespace mantissa::test {

// Reads a GGUF file by ggml's definitions of its blocks, one value at a time.
struct GgufFile {
  explicit GgufFile(const std::filesystem::path& path);

  struct Entry {
    uint32_t type;
    Doubles values;
  };

  Json keys;
  std::map<std::string, Entry> tensors;
};

}  // namespace mantissa::test
