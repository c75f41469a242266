#include "workflows/comparison_folder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "analysis/report.h"
#include "core/check.h"
#include "core/checksum.h"
#include "core/json.h"
#include "train/checkpoint/progress.h"
#include "workflows/run_folder.h"

namespace mantissa {
namespace {

constexpr const char* kSettingsFile = "settings.json";
// Version 2 adds varied values, lengths, the first seed and the rule for stopping.
constexpr int kSettingsVersion = 2;

// Percent-encodes all but letters, digits and `kept`, so that the text cannot be a path.
std::string encoded(const std::string& text, std::string_view kept) {
  std::string name;
  for (const unsigned char letter : text) {
    name += std::isalnum(letter) != 0 || kept.find(static_cast<char>(letter)) != std::string::npos
                ? std::string(1, letter)
                : fmt::format("%{:02X}", letter);
  }
  return name;
}

// A precision's dots are encoded too, so that it cannot clash with the comparison's files. A long value, such
// as a path, is cut to its end and its checksum.
std::string folder_of(const ComparisonSettings::Entry& entry) {
  constexpr size_t kLongestValue = 60;
  std::string path;
  for (const auto& [setting, value] : entry.values) {
    const std::string text = value.size() <= kLongestValue ? value
                                                           : fmt::format("{:016x}-{}", Checksum::of(value),
                                                                         value.substr(value.size() - 40));
    path += fmt::format("{}={}/", encoded(setting, "-_"), encoded(text, "-_.+"));
  }
  return path + encoded(entry.name, "-_") +
         std::array{"", "/half-steps", "/twice-steps"}[static_cast<size_t>(entry.length)];
}

Json to_json(const ComparisonSettings& settings) {
  Json json{{"version", kSettingsVersion},
            {"seeds", settings.seeds},
            {"machines", Json::array()},
            {"baseline", encoded(settings.precisions[0].name, "-_")},
            {"first_seed", settings.first_seed}};
  if (settings.until_interval) json["until_interval"] = *settings.until_interval;
  json["setup"] = settings.setup;
  if (settings.within) json["within"] = *settings.within;
  for (const ComparisonSettings::Entry& entry : settings.precisions) {
    json["order"].push_back(
        {{"name", entry.name}, {"recipe", entry.recipe}, {"values", entry.values}, {"length", entry.length}});
    for (const auto& [name, value] : entry.settings) json["precisions"][folder_of(entry)][name] = value;
  }
  // Round-trip through text to match what is read back later, since a layer pattern may not be valid UTF-8.
  return Json::parse(to_text(json));
}

std::set<std::string> differences(const Json& earlier, const Json& asked) {
  std::set<std::string> found;
  const auto add = [&](const std::string& prefix, const std::string& what, const Json& before,
                       const Json& now) {
    found.insert(prefix + describe_change(what,
                                          before.is_string() ? before.get<std::string>() : before.dump(),
                                          now.is_string() ? now.get<std::string>() : now.dump()));
  };
  if (earlier.value("first_seed", 1) != asked["first_seed"])
    add("", "--first-seed", earlier.value("first_seed", 1), asked["first_seed"]);
  // With a rule for stopping, the seeds were only a limit.
  if (earlier.at("seeds") > asked["seeds"] && !earlier.contains("until_interval"))
    add("", "--seeds", earlier["seeds"], asked["seeds"]);
  if (earlier.at("baseline") != asked["baseline"])
    add("", "the first of --precisions", earlier["baseline"], asked["baseline"]);
  for (const auto& [precision, settings] : earlier.at("precisions").items()) {
    if (!asked["precisions"].contains(precision)) {
      const bool is_plain = precision.find('/') == std::string::npos && asked["order"][0]["values"].empty();
      found.insert(is_plain ? message("`precisions` had {}", precision)
                            : message("it has runs that these `precisions`, `vary` and `token_cost` leave "
                                      "out, or `vary` had other flags or another order"));
      continue;
    }
    const Json& now = asked["precisions"][precision];
    const auto stored = settings.get<std::map<std::string, std::string>>();
    for (const auto& [name, value] : with_implied_settings({stored.begin(), stored.end()})) {
      if (now.contains(name) && now[name] != value)
        add(name.starts_with("the recipe") ? fmt::format("for {}, ", precision) : "", name, value, now[name]);
    }
  }
  return found;
}

Json read_settings(const std::filesystem::path& folder) {
  Json settings = read_json_object(folder / kSettingsFile);
  require(!(number_at(settings, "version") > kSettingsVersion),
          "{} is from a newer Mantissa; this one reads up to version {}", folder / kSettingsFile,
          kSettingsVersion);
  return settings;
}

const std::filesystem::path& checked(const std::filesystem::path& path, const ComparisonSettings& settings) {
  require_no_file(path);
  if (ComparisonFolder::is_at(path)) return path;
  std::vector<std::string> ours{
      analysis::kMetricsFile, kConfigFile, analysis::kReportFile, analysis::kHistoryFile, kResultsFile,
      kSettingsFile,          "gaps.svg",  "results.csv",         "results.tex"};
  for (const ComparisonSettings::Entry& precision : settings.precisions)
    ours.push_back(*std::filesystem::path(folder_of(precision)).begin());
  for (const std::string& name : ours)
    require(!is_taken(path / name), "{} has a {} that is not of a comparison; choose another `out`", path,
            name);
  return path;
}

}  // namespace

ComparisonFolder::ComparisonFolder(const std::filesystem::path& path, const ComparisonSettings& settings,
                                   const std::string& config)
    : path_(path), lock_(checked(path, settings)) {
  Json asked = to_json(settings);
  if (const std::filesystem::path file = path / kSettingsFile; exists(file)) {
    const Json earlier = read_settings(path);
    try {
      asked["machines"] = earlier.at("machines").get<std::set<std::string>>();
      const std::set<std::string> found = differences(earlier, asked);
      const std::string listed = fmt::format("{}", fmt::join(found, "; "));
      require(found.empty(),
              "{} holds a comparison with other settings: {}. Seeds, precisions and values can only be "
              "added; change "
              "that back, or choose another `out`",
              path, listed);
    } catch (const Json::exception&) {
      fail("{} is not that of a comparison; choose another `out`", file);
    }
  }
  remove_drafts(path);
  write_file(path / kSettingsFile, to_text(asked, 2) + "\n");
  if (!config.empty()) write_file(path / kConfigFile, config);
}

void ComparisonFolder::add_machine(const std::string& machine) {
  Json settings = read_json_object(path_ / kSettingsFile);
  auto machines = settings["machines"].get<std::set<std::string>>();
  if (!machines.insert(machine).second) return;
  settings["machines"] = machines;
  write_file(path_ / kSettingsFile, to_text(settings, 2) + "\n");
}

bool ComparisonFolder::is_at(const std::filesystem::path& path) {
  if (!is_taken(path / kSettingsFile)) return false;
  const Json settings = Json::parse(read_file(path / kSettingsFile, kMaxJsonBytes), nullptr, false);
  return settings.contains("version") && settings.contains("baseline");
}

ComparisonSettings ComparisonFolder::read(const std::filesystem::path& path) try {
  const Json stored = read_settings(path);
  ComparisonSettings settings;
  const double seeds = number_at(stored, "seeds");
  require(seeds >= 1 && seeds <= kMaxSeeds, "{} is damaged: it has {} seeds", path / kSettingsFile, seeds);
  settings.seeds = static_cast<int64_t>(seeds);
  if (stored.contains("within")) settings.within = stored["within"].get<double>();
  if (stored.contains("until_interval")) settings.until_interval = stored["until_interval"].get<double>();
  settings.first_seed = stored.value("first_seed", int64_t{1});
  require(settings.first_seed >= 0 && settings.first_seed <= INT32_MAX, "{} is damaged: its first seed is {}",
          path / kSettingsFile, settings.first_seed);
  settings.setup = stored.value("setup", analysis::Setup());
  if (const auto machines = stored.at("machines").get<std::set<std::string>>(); !machines.empty())
    settings.setup.emplace_back("Machine", fmt::to_string(fmt::join(machines, "; and for some runs ")));
  for (const Json& entry : stored.value("order", Json::array())) {
    const int length = entry.value("length", 0);
    require(length == 0 || (length > 0 && length <= 2 && !settings.precisions.empty()),
            "{} is damaged: it has a length of {}", path / kSettingsFile, length);
    settings.precisions.push_back({entry.at("name"),
                                   {},
                                   entry.at("recipe"),
                                   entry.value("values", RunSettings()),
                                   static_cast<Length>(length)});
  }
  return settings;
} catch (const Json::exception&) {
  fail("{} is not that of a comparison", path / kSettingsFile);
}

std::filesystem::path ComparisonFolder::run_in(const std::filesystem::path& folder,
                                               const ComparisonSettings::Entry& entry, int64_t seed) {
  return folder / folder_of(entry) / fmt::format("seed-{}", seed);
}

}  // namespace mantissa
