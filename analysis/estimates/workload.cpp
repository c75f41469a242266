#include "analysis/estimates/workload.h"

#include <algorithm>
#include <cmath>

#include "models/family.h"
#include "optim/grid_settling.h"
#include "optim/optimizer.h"
#include "parallel/weight_gathers.h"

namespace mantissa::estimates {
namespace {

// Divides and rounds up, without overflowing for sizes near the largest integer.
int64_t parts_of(int64_t total, int64_t each) { return (total - 1) / each + 1; }

}  // namespace

Frozen Frozen::of(const ModelFolder& folder) {
  if (!folder.is_quantized()) return {};
  const Workload work{folder.config(), {}};
  const double others = work.table_elements() * static_cast<double>(size_of(folder.stored_dtype()));
  return {std::max(static_cast<double>(folder.weight_bytes()) - others, 0.0) /
          (work.layers() * work.block_elements())};
}

int64_t Workload::share() const { return parts_of(batch, layout.batch_shares(ranks)); }
int64_t Workload::passes() const { return micro_batch > 0 ? parts_of(share(), micro_batch) : 1; }
int64_t Workload::pass() const { return parts_of(share(), passes()); }

double Workload::travelling_bytes() const {
  const OperandSpec& weight = precision.recipe.forward.right;
  const bool as_codes = shards_weights() && weight.format.tensor_scale == TensorScale::delayed &&
                        weight.format.element.bits == 8 && std::ranges::all_of(block(), [](const Matrix& m) {
                          return std::fmod(m.outputs, 32) + std::fmod(m.inputs, 32) == 0;
                        });
  return as_codes ? 1 : compute_bytes();
}

bool Workload::keeps_head_on(Device device) const {
  return shards_weights() && model.is_tied() && !frozen && WeightGathers::keeps_tied_on(device);
}

std::array<Matrix, 4> Workload::block() const {
  const auto part = [&](int64_t size) { return static_cast<double>(parts_of(size, layout.tensor_parallel)); };
  const Heads heads = model.attention_heads();
  const double hidden = part(model.mlp_units());
  return {{{part(heads.columns()), width()},
           {width(), part(heads.query_columns())},
           {static_cast<double>(layer_spec(model, 0).mlp_sections()) * hidden, width()},
           {width(), hidden}}};
}

double Workload::block_elements() const {
  double total = 0;
  for (const Matrix& matrix : block()) total += matrix.elements();
  return total;
}

double Workload::table_elements() const {
  return (model.is_tied() ? 1 : 2) * head().elements() +
         (family_of(model.arch).learns_positions ? static_cast<double>(model.context) * width() : 0);
}

double Workload::vector_elements() const {
  const auto [qkv, attention_out, mlp_in, mlp_out] = block();
  const LayerSpec spec = layer_spec(model, 0);
  return ((spec.branch_norms ? 4 : 2) * layers() + 1) * width() *
             (spec.norm.kind == NormOptions::Kind::layer ? 2 : 1) +
         layers() * ((spec.head_norms ? 2 * static_cast<double>(model.attention_heads().size) : 0) +
                     (spec.qkv_bias ? qkv.outputs : 0) + (spec.attention_out_bias ? width() : 0) +
                     (spec.mlp_bias ? mlp_in.outputs + width() : 0));
}

double Workload::mean_keys() const {
  // A model that is too deep to build is judged by its first layers.
  const int64_t counted = std::min<int64_t>(model.layers, 1200);
  const auto tokens = static_cast<double>(context);
  double keys = 0;
  for (int64_t layer = 0; layer < counted; ++layer) {
    const int64_t window = layer_spec(model, layer).attention.window;
    const double most = window > 0 ? std::min(static_cast<double>(window), tokens) : tokens;
    keys += most - most * most / (2 * tokens);
  }
  return keys / static_cast<double>(counted);
}

Workload Workload::of_teacher() const {
  Workload work{teacher.value().model, Precision(name_of(precision.compute)), context, pass()};
  work.frozen = teacher.value().frozen;
  return work;
}

double Workload::state_bytes(OptimizerState form) const {
  const double matrices = layers() * block_elements();
  const double settling =
      precision.osci_reset.threshold > 0 ? GridSettling::kStateNames.size() * sizeof(float) : 0;
  return (matrices * (Optimizer::bytes_per_weight(optimizer, form) + settling) +
          (elements() - matrices) * Optimizer::bytes_per_weight("adamw", form)) /
         slices();
}

double bytes_per_value(const QuantSpec& format, double row_length) {
  return format.element.bits > 16 ? 4 : format.bits_per_value(static_cast<int64_t>(row_length)) / 8;
}

}  // namespace mantissa::estimates
