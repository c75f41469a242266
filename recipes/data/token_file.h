#pragma once

#include <memory>
#include <span>

#include "core/files.h"

namespace mantissa {

// By its name: ".bin" or ".bin.gz", in any letter case.
bool is_token_file(const std::filesystem::path& path);

// One file as an array of ids. It holds no descriptor open, so a corpus may have any number of files.
class TokenFile {
 public:
  // A gzipped file is unpacked onto the end of `spool`, a temporary file that is made on first need.
  TokenFile(std::filesystem::path path, int64_t vocab, std::shared_ptr<File>& spool);

  int64_t size() const { return size_; }
  int64_t token_bytes() const { return token_bytes_; }
  void read(int64_t first, std::span<int32_t> tokens) const;
  void check_first(int64_t count) const;

 private:
  void read_bytes(int64_t offset, int64_t bytes, void* destination) const;
  void read_layout(int64_t bytes);

  std::filesystem::path path_;
  int64_t vocab_;
  std::shared_ptr<const File> spool_;
  int64_t start_ = 0;  // the first token's byte, in the file or the spool
  int64_t size_ = 0;
  int64_t token_bytes_ = 1;
};

}  // namespace mantissa
