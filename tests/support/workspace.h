#pragma once

#include <filesystem>

#include "core/json.h"
#include "tests/support/expectations.h"

namespace mantissa::test {

// A bundle that was built elsewhere sets MANTISSA_SOURCE_DIR and MANTISSA_MPIEXEC in the environment.
std::filesystem::path source_folder();
std::filesystem::path programs_folder();
std::filesystem::path fixture(const std::string& name);
std::string read_text(const std::filesystem::path& path);

struct Outcome {
  int status;
  std::string out, err;

  // An ordinary failure, with the words in its message and no results.
  testing::AssertionResult refused(const Words& words) const;
  Json json() const;
};

// A test with a folder of its own, in which it can run the programs that were built.
class Workspace : public testing::Test {
 protected:
  Workspace();
  ~Workspace() override;

  std::filesystem::path at(const std::string& name) const { return root_ / name; }
  std::filesystem::path write(const std::string& name, const std::string& content) const;
  std::filesystem::path write_gzip(const std::string& name, const std::string& content) const;
  std::filesystem::path copy_fixture(const std::string& fixture_name, const std::string& name) const;

  // A shell command, with the programs on the path.
  Outcome run(const std::string& command) const;
  static std::string mpirun(int ranks);

  // The lines of a run's metrics.jsonl that have this key, and their values of it.
  std::vector<Json> lines_with(const std::string& folder, const std::string& key) const;
  Doubles metrics(const std::string& folder, const std::string& key) const;

 private:
  std::filesystem::path root_;
};

// Made-up sentences with enough pattern to learn from.
std::string sample_text(size_t bytes);

}  // namespace mantissa::test
