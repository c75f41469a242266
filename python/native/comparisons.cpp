// The intervals and the report of runs that the user's own loop trained.

#include <cmath>

#include "analysis/report.h"
#include "python/native/bindings.h"

namespace mantissa::python {
namespace {

using analysis::RunRecord;

void make_run(RunRecord* self, double val_loss, const std::vector<double>& losses, double step_ms) {
  new (self) RunRecord;
  for (const double loss : losses) self->steps.push_back({.loss = loss});
  self->history.steps = std::ssize(losses);
  if (!std::isfinite(val_loss)) {
    self->divergence = "its validation loss is not finite";
    return;
  }
  self->val_loss = val_loss;
  self->median_step_ms = step_ms;
}

// Returns the JSON, the notes and the report.
auto compare(const std::vector<std::pair<std::string, std::vector<RunRecord>>>& runs,
             std::optional<double> within) {
  analysis::Comparison comparison{.within = within};
  for (const auto& [name, records] : runs) comparison.contenders.push_back({name, records});
  return std::tuple(
      comparison.json(-1), comparison.notes(),
      analysis::losses_page(comparison, {{"Runs", "trained by another program, and paired by seed"}}));
}

}  // namespace

void bind_comparisons(nb::module_& module) {
  nb::class_<RunRecord>(module, "Run").def("__init__", &make_run);
  module.def("compare", &compare);
}

}  // namespace mantissa::python
