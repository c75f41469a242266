#pragma once

#include "analysis/run_history.h"
#include "core/folder_lock.h"
#include "workflows/compare.h"

namespace mantissa {

constexpr int64_t kMaxSeeds = 1000;
constexpr const char* kResultsFile = "compare.json";

struct ComparisonSettings {
  struct Entry {
    std::string name;  // of the precision
    RunSettings settings;
    std::vector<std::string> recipe;  // in words
    RunSettings values{};             // of the varied settings
    Length length = Length::usual;
  };

  std::vector<Entry> precisions{};  // under each set of values, the baseline first
  int64_t seeds = 0;
  std::optional<double> within{};
  analysis::Setup setup{};
  int64_t first_seed = 1;
  std::optional<double> until_interval{};
};

// A comparison's output folder, with a subfolder for each set of varied values, precision and seed. Only rank
// 0 has this object.
class ComparisonFolder : NonCopyable {
 public:
  static bool is_at(const std::filesystem::path& path);
  // Reads all but each precision's `settings`. The setup ends with the machines that have trained there. The
  // first release stored neither a setup, the recipes, `within`, nor the precisions' order.
  static ComparisonSettings read(const std::filesystem::path& path);
  static std::filesystem::path run_in(const std::filesystem::path& folder,
                                      const ComparisonSettings::Entry& entry, int64_t seed);

  // Throws if the folder holds anything other than this comparison, or an earlier version of it with fewer
  // seeds, precisions or values.
  ComparisonFolder(const std::filesystem::path& path, const ComparisonSettings& settings,
                   const std::string& config);

  void add_machine(const std::string& machine);
  void require_in_place() const { lock_.require_in_place(); }

 private:
  std::filesystem::path path_;
  FolderLock lock_;
};

}  // namespace mantissa
