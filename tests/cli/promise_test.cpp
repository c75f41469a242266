
#include <set>

#include "core/check.h"
#include "core/json.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

// tests/fixtures/v1/commands.json lists what scripts may rely on. Entries may be added to it, but never
// removed.
using Promise = Workspace;

void list_keys(const Json& json, const std::string& path, std::set<std::string>& keys) {
  for (const auto& [key, value] : json.items()) {
    const std::string own = json.is_array() ? path : fmt::format("{}/{}", path, key);
    keys.insert(own);
    if (value.is_structured()) list_keys(value, own, keys);
  }
}

TEST_F(Promise, EveryCommandKeepsItsFlagsAndOutputKeys) {
  write("text.txt", sample_text(2000));
  const Json promised = read_json_object(fixture("v1/commands.json"));
  for (const Json& command : promised["commands"]) {
    const std::string name = command["name"];
    SCOPED_TRACE(name);
    const std::string help = run(fmt::format("mantissa {} --help", name)).out;
    for (const std::string flag : command["flags"]) EXPECT_TRUE(mentions(help, {fmt::format("  {} ", flag)}));
    std::set<std::string> keys;
    list_keys(run(fmt::format("mantissa {} --json {}", name, command["example"].get<std::string>())).json(),
              "", keys);
    for (const std::string key : command["keys"]) EXPECT_TRUE(keys.contains(key)) << key;
  }
  EXPECT_TRUE(mentions(run("mantissa --version").out, {"mantissa "}));
}

TEST_F(Promise, AMixtureOfOurOwnTypeKeepsTheLossThatItWasSavedWith) {
  copy_fixture("v2/mixture", "mixture");
  const Json saved = read_json_object(fixture("v2/mixture/summary.json"));
  EXPECT_NEAR(run("mantissa eval --json --model mixture/model --data mixture/text.txt").json()["loss"],
              saved["val_loss"], 1e-5);
}

}  // namespace
}  // namespace mantissa::test
