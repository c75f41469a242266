#include "workflows/report.h"

#include "analysis/report.h"
#include "cli/command.h"
#include "cli/status.h"
#include "core/check.h"
#include "core/json.h"
#include "workflows/comparison_folder.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  std::string folder, baseline;
  bool json = false;
};

void report(const Arguments& arguments, const World& world) {
  require(!arguments.folder.empty(), "name the folder of a run or a comparison");
  if (!world.is_first()) return;
  const std::filesystem::path folder = arguments.folder, page = folder / analysis::kReportFile;
  const bool compares = ComparisonFolder::is_at(folder);
  const analysis::Comparison comparison = write_report(folder, arguments.baseline);
  Status status(world);
  status.note_idle(!compares && !arguments.baseline.empty(), "--baseline", "that folder holds a single run");
  if (compares && !arguments.json) fmt::print("{}", comparison.text());
  status.notes(comparison.notes());
  if (!arguments.json) return fmt::print("report saved in {}\n", page);
  Json json = compares ? Json::parse(comparison.json(-1)) : Json::object();
  json["report"] = page.native();
  fmt::print("{}\n", to_text(json));
}

}  // namespace

Command report_command() {
  const auto arguments = std::make_shared<Arguments>();
  return {"report",
          "Write the report of a run or a comparison again, finished or not",
          "mantissa report study --baseline bf16",
          {flag("folder", "DIR", "the --out of train or compare", arguments->folder),
           flag("--baseline", "NAME", "the precision to measure gaps from (default: the comparison's first)",
                arguments->baseline),
           flag("--json", "print the report's path and a comparison's results as JSON", arguments->json)},
          [arguments](const World& world) { report(*arguments, world); }};
}

}  // namespace mantissa::cli
