#include <algorithm>
#include <sstream>

#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

// Each file below `folder`, with what it includes.
std::vector<std::pair<std::string, std::string>> includes_in(const std::filesystem::path& folder) {
  std::vector<std::pair<std::string, std::string>> includes;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    std::istringstream text(entry.is_regular_file() ? read_text(entry.path()) : "");
    for (std::string line; std::getline(text, line);) {
      if (line.starts_with("#include ")) includes.emplace_back(entry.path(), line.substr(9));
    }
  }
  EXPECT_FALSE(includes.empty()) << folder;
  return includes;
}

TEST(Layering, AFolderIncludesOnlyFromThoseBeforeIt) {
  const Words order{"core", "kernels", "autograd", "nn", "optim", "parallel", "quant", "recipes", "tests"};
  for (auto folder = order.begin(); folder + 1 != order.end(); ++folder) {
    for (const auto& [file, included] : includes_in(source_folder() / *folder)) {
      EXPECT_EQ(std::find(folder + 1, order.end(), included.substr(1, included.find('/') - 1)), order.end())
          << file << " includes " << included;
    }
  }
}

TEST(Layering, PublicHeadersNeedOnlyTheStandardLibrary) {
  for (const auto& [file, included] : includes_in(programs_folder() / "include")) {
    EXPECT_TRUE(included.starts_with("<mantissa/") || included.find('.') == std::string::npos)
        << file << " includes " << included;
  }
}

}  // namespace
}  // namespace mantissa::test
