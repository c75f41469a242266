// A comparison's results for spreadsheets and papers. Users choose the names in them, so each name stays
// plain text.

#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/comparison.h"

namespace mantissa::analysis {
namespace {

std::string csv_text(std::string_view text) {
  // A spreadsheet would run a cell that starts with one of these as a formula.
  const size_t first = text.find_first_not_of(' ');
  std::string cell =
      first != std::string::npos && std::string_view("=+-@\t\r\n").find(text[first]) != std::string::npos
          ? "'"
          : "";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell.find_first_of(",;\"\t\r\n") == std::string::npos ? cell : '"' + cell + '"';
}

std::string csv_number(double number) { return std::isfinite(number) ? fmt::format("{}", number) : ""; }

std::string tex_text(std::string_view text) {
  static const std::map<char, std::string_view> kSymbols{{'\\', "backslash"},  {'~', "asciitilde"},
                                                         {'^', "asciicircum"}, {'<', "less"},
                                                         {'>', "greater"},     {'|', "bar"}};
  std::string safe;
  for (const char letter : text) {
    if (kSymbols.contains(letter)) {
      safe += fmt::format("\\text{}{{}}", kSymbols.at(letter));
    } else if (letter == '[' ||
               letter == '*') {  // at the start of a row, these would continue the \\ before it
      safe += fmt::format("{{{}}}", letter);
    } else {
      if (std::string_view("&%$#_{}").find(letter) != std::string::npos) safe += '\\';
      safe += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return safe;
}

}  // namespace

std::string Comparison::csv() const {
  std::string text =
      "precision,val_loss,gap_percent,interval_low,interval_high,finished_seeds,diverged_seeds,median_step_"
      "ms,tokens_per_s,peak_bytes_per_rank,verdict";
  const std::set<std::string> metrics = metric_names();
  for (const std::string& metric : metrics) text += "," + csv_text(metric);
  for (const auto& [setting, value] : contenders[0].values) text += "," + csv_text(setting);
  const bool has_lengths = !contenders[0].shorter.empty();
  if (has_lengths) text += ",token_multiplier";
  for (const Contender& contender : contenders) {
    const auto [mean, interval] = gap(contender);
    const std::optional<Verdict> judged = verdict(contender);
    text += fmt::format(
        "\n{},{},{},{},{},{},{},{},{},{},{}", csv_text(contender.precision),
        csv_number(contender.mean_of(&RunRecord::val_loss)), csv_number(mean),
        csv_number(interval ? interval->low : NAN), csv_number(interval ? interval->high : NAN),
        std::ranges::count_if(contender.runs, [](const RunRecord& run) { return !std::isnan(run.val_loss); }),
        contender.divergences(), csv_number(contender.mean_of(&RunRecord::median_step_ms)),
        csv_number(contender.mean_of(&RunRecord::tokens_per_s)),
        csv_number(contender.mean_of(&RunRecord::peak_bytes)), judged ? name_of(*judged) : "");
    const std::map<std::string, double> own = contender.mean_metrics();
    for (const std::string& metric : metrics)
      text += "," + csv_number(own.contains(metric) ? own.at(metric) : NAN);
    for (const auto& [setting, value] : contender.values) text += "," + csv_text(value);
    if (has_lengths) text += "," + csv_number(token_multiplier(contender).mean);
  }
  return text + "\n";
}

std::string Comparison::tex() const {
  std::vector<std::vector<std::string>> rows = table();
  std::string text = fmt::format("% Needs \\usepackage{{booktabs}}\n\\begin{{tabular}}{{l{}}}\n\\toprule\n",
                                 std::string(rows[0].size() - 1, 'r'));
  for (std::vector<std::string>& row : rows) {
    std::ranges::transform(row, row.begin(), tex_text);
    text += fmt::format("{} \\\\\n{}", fmt::join(row, " & "), &row == rows.data() ? "\\midrule\n" : "");
  }
  return text + "\\bottomrule\n\\end{tabular}\n";
}

}  // namespace mantissa::analysis
