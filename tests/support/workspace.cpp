#include "tests/support/workspace.h"

#include <sys/wait.h>
#include <zlib.h>

#include <array>
#include <fstream>
#include <random>

#include "core/check.h"

namespace mantissa::test {
namespace {

const char* setting(const char* variable, const char* as_built) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : as_built;
}

}  // namespace

std::filesystem::path source_folder() { return setting("MANTISSA_SOURCE_DIR", MANTISSA_SOURCE_DIR); }

std::filesystem::path programs_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / kBackend.programs;
}

std::filesystem::path fixture(const std::string& name) { return source_folder() / "tests/fixtures" / name; }

std::string read_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  EXPECT_TRUE(file.is_open()) << path;
  return {std::istreambuf_iterator<char>(file), {}};
}

testing::AssertionResult Outcome::refused(const Words& words) const {
  if (status < 1 || status > 127 || !out.empty())
    return testing::AssertionFailure() << "status " << status << ": " << out << err;
  return mentions(err, words);
}

Json Outcome::json() const {
  EXPECT_EQ(status, 0) << err;
  return Json::parse(out);
}

Workspace::Workspace() {
  std::string name = std::filesystem::temp_directory_path() / "mantissa-test-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "cannot create {}", name);
  root_ = name;
}

Workspace::~Workspace() { remove_all(root_); }

std::filesystem::path Workspace::write(const std::string& name, const std::string& content) const {
  create_directories(at(name).parent_path());
  std::ofstream(at(name), std::ios::binary) << content;
  return at(name);
}

std::filesystem::path Workspace::write_gzip(const std::string& name, const std::string& content) const {
  gzFile file = gzopen(at(name).c_str(), "wb");
  gzwrite(file, content.data(), content.size());
  gzclose(file);
  return at(name);
}

std::filesystem::path Workspace::copy_fixture(const std::string& fixture_name,
                                              const std::string& name) const {
  remove_all(at(name));
  copy(fixture(fixture_name), at(name), std::filesystem::copy_options::recursive);
  return at(name);
}

Outcome Workspace::run(const std::string& command) const {
  const std::string line = fmt::format(
      R"(cd '{0}' && export XDG_CACHE_HOME="$PWD/.cache" && PATH='{1}:{1}/examples':"$PATH" && ({2}) </dev/null >.out 2>.err)",
      root_, programs_folder(), command);
  const int status = std::system(line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 255, read_text(at(".out")), read_text(at(".err"))};
}

std::string Workspace::mpirun(int ranks) {
  return fmt::format("env {} {} -n {} ", MANTISSA_LAUNCHER_ENVIRONMENT,
                     setting("MANTISSA_MPIEXEC", MANTISSA_MPIEXEC), ranks);
}

std::vector<Json> Workspace::lines_with(const std::string& folder, const std::string& key) const {
  std::vector<Json> lines;
  std::ifstream text(at(folder) / "metrics.jsonl");
  for (std::string line; std::getline(text, line);) {
    if (Json::parse(line).contains(key)) lines.push_back(Json::parse(line));
  }
  return lines;
}

Doubles Workspace::metrics(const std::string& folder, const std::string& key) const {
  Doubles values;
  for (const Json& line : lines_with(folder, key)) values.push_back(line[key]);
  return values;
}

std::string sample_text(size_t bytes) {
  constexpr std::array kSubjects{"the cat", "a horse", "my neighbour", "the river"};
  constexpr std::array kVerbs{"follows", "ignores", "remembers"};
  std::mt19937 generator(7);
  std::string text;
  while (text.size() < bytes) {
    text.append(kSubjects[generator() % 4]).append(" ").append(kVerbs[generator() % 3]).append(" ");
    text.append(kSubjects[generator() % 4]).append(".\n");
  }
  return text.substr(0, bytes);
}

}  // namespace mantissa::test
