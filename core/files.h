#pragma once

// Files whose every failure is an `Error` that names the path and the system's reason.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/pinned.h"

namespace mantissa {

class File : Pinned {
 public:
  enum class Mode {
    read,     // an existing regular file
    create,   // a new one; fails if the path exists
    replace,  // a new or emptied one
    scratch,  // a nameless one in the folder `path`, gone when closed
  };

  File(std::filesystem::path path, Mode mode);
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const;
  // Reads exactly `bytes`, or throws.
  void read(int64_t offset, int64_t bytes, void* destination) const;
  void append(std::string_view bytes);
  // Makes the content durable and closes, which is where some file systems first report a full disk.
  void finish();

 private:
  [[noreturn]] void fail_to(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
};

// After a kill or an I/O error the path holds its old content or all of the new, never a part.
class AtomicFile : Pinned {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();

  void append(std::string_view bytes) { draft_.append(bytes); }
  void commit();

 private:
  std::filesystem::path path_;
  File draft_;
};

// The whole file; one larger than `limit` bytes is refused unread.
std::string read_file(const std::filesystem::path& path, int64_t limit);
void write_file(const std::filesystem::path& path, std::string_view content);
void make_folder(const std::filesystem::path& path);

}  // namespace mantissa
