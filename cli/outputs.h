#pragma once

// The --out of commands other than training. Making one of these objects claims the output, before any work:
// it throws if the output cannot be written or another job is writing it, and clears what a killed job has
// left there.

#include "core/folder_lock.h"
#include "models/model_folder.h"

namespace mantissa::cli {

// A file, which may replace an old result but not an input.
class OutputFile : NonCopyable {
 public:
  OutputFile(const std::filesystem::path& out, const std::vector<std::filesystem::path>& inputs);
  ~OutputFile();

 private:
  std::filesystem::path lock_file_;
  FolderLock lock_;
};

// The data files, and the files of a model's folder apart from earlier exports.
std::vector<std::filesystem::path> inputs_of(const std::filesystem::path& model,
                                             const std::vector<std::string>& data);

// A new or empty folder for a model. Unless `keep` is called, whatever was written is removed again.
class OutputFolder : NonCopyable {
 public:
  explicit OutputFolder(const std::filesystem::path& out);
  ~OutputFolder();

  void write(LanguageModel& model, const SaveOptions& options);
  void keep() { is_saved_ = true; }

 private:
  std::filesystem::path out_;
  bool existed_;
  FolderLock lock_;
  bool is_saved_ = false;
};

// Parses --dtype. The default is the dtype in which the folder stores its weights.
DType dtype_to_save(const std::string& name, const ModelFolder& folder);

}  // namespace mantissa::cli
