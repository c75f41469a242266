#include "cli/probe_results.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cli/status.h"
#include "core/json.h"

namespace mantissa::cli {
namespace {

using analysis::LayerProbe;
using analysis::Probe;

double percent_of_loss(double shift, const Probe& probe) { return 100 * shift / probe.exact_loss; }

// The probe's place in the ranking, where 1 has the gradient that is closest to FP32's.
int64_t rank_of(const Probe& probe, const std::vector<Probe>& all) {
  const auto score = [](const Probe& one) {
    return std::isnan(one.gradient.cosine()) ? -2 : one.gradient.cosine();
  };
  return 1 + std::ranges::count_if(all, [&](const Probe& other) { return score(other) > score(probe); });
}

Json to_json(const analysis::ByGemm& agreements) {
  Json json;
  for (size_t gemm = 0; gemm < agreements.size(); ++gemm)
    json[std::string(kGemmNames[gemm])] = agreements[gemm].cosine();
  return json;
}

double flipped_share(const Probe& probe) {
  double flipped = 0, choices = 0;
  for (const analysis::RoutingProbe& layer : probe.routing) {
    flipped += layer.flipped;
    choices += layer.choices;
  }
  return flipped / choices;
}

std::vector<std::string> row_of(const std::string& name, double shift, const analysis::Agreement& gradient,
                                const analysis::ByGemm& gemms) {
  std::vector row{name, fmt::format("{:+.3f}%", shift), fmt::format("{:.5f}", gradient.cosine())};
  for (const analysis::Agreement& gemm : gemms) row.push_back(fmt::format("{:.5f}", gemm.cosine()));
  return row;
}

Table table_of(const char* what) {
  return {{what, "loss shift", "gradient", "forward", "input grad", "weight grad"}};
}

void print_layers(const Probe& probe) {
  Table table = table_of("layer");
  for (const LayerProbe& layer : probe.layers)
    table.push_back(
        row_of(layer.name, percent_of_loss(layer.loss_shift, probe), layer.gradient, layer.products));
  fmt::print("\n{}\n", probe.precision);
  print_table(table);
  for (const auto& [name, flipped, choices] : probe.routing)
    fmt::print("{} flips {:.2f}% of its routing choices\n", name, 100 * flipped / choices);
  std::string names;
  double carried = 0;
  for (const LayerProbe* layer : probe.layers_to_keep()) {
    names += " " + layer->name;
    carried += layer->loss_shift;
  }
  if (names.empty()) return fmt::print("No layer needs a higher precision for the forward GEMM's sake.\n");
  fmt::print("Keep these in higher precision, for {:.0f}% of the shift: --exclude{}\n",
             100 * carried / probe.summed_loss_shift(), names);
}

}  // namespace

std::string json_of(const std::vector<Probe>& probes) {
  Json results = Json::array();
  for (const Probe& probe : probes) {
    Json& result = results.emplace_back(
        Json{{"precision", probe.precision},
             {"rank", rank_of(probe, probes)},
             {"loss", probe.loss},
             {"loss_shift_percent", percent_of_loss(probe.loss - probe.exact_loss, probe)},
             {"gradient_cosine", probe.gradient.cosine()},
             {"gradient_cosine_by_gemm", to_json(probe.by_gemm)},
             {"keep", Json::array()}});
    for (const LayerProbe* layer : probe.layers_to_keep()) result["keep"].push_back(layer->name);
    if (!probe.routing.empty()) result["routing_flips"] = flipped_share(probe);
    for (const auto& [name, flipped, choices] : probe.routing)
      result["routing"].push_back(
          {{"layer", name}, {"flipped", std::llround(flipped)}, {"choices", std::llround(choices)}});
    for (const LayerProbe& layer : probe.layers) {
      result["layers"].push_back({{"layer", layer.name},
                                  {"loss_shift_percent", percent_of_loss(layer.loss_shift, probe)},
                                  {"gradient_cosine", layer.gradient.cosine()},
                                  {"product_cosine_by_gemm", to_json(layer.products)}});
    }
  }
  return to_text({{"fp32_loss", probes[0].exact_loss}, {"results", results}}) + "\n";
}

void print(const std::vector<Probe>& probes) {
  fmt::print(
      "By layer: the loss shift that it causes (an estimate), the cosine of its gradient to FP32's,\nand "
      "that of each of its products from exact operands.\n");
  std::ranges::for_each(probes, print_layers);
  Table table = table_of("precision");
  if (!probes[0].routing.empty()) table[0].emplace_back("routing flips");
  table[0].emplace_back("rank");
  for (const Probe& probe : probes) {
    table.push_back(row_of(probe.precision, percent_of_loss(probe.loss - probe.exact_loss, probe),
                           probe.gradient, probe.by_gemm));
    if (!probe.routing.empty()) table.back().push_back(fmt::format("{:.2f}%", 100 * flipped_share(probe)));
    table.back().push_back(std::to_string(rank_of(probe, probes)));
  }
  fmt::print(
      "\nThe whole model: the shift from FP32's loss of {:.4f}, the cosine of the gradient to FP32's,\nand "
      "the same with only one GEMM rounded.\n\n",
      probes[0].exact_loss);
  print_table(table);
}

}  // namespace mantissa::cli
