#include "analysis/estimates/workload.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "models/family.h"
#include "optim/grid_settling.h"
#include "optim/optimizer.h"
#include "parallel/stages.h"
#include "parallel/weight_gathers.h"
#include "train/schedule.h"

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
int64_t Workload::passes() const { return parts_of(share(), layout.micro_batch_for(share(), micro_batch)); }
int64_t Workload::pass() const { return parts_of(share(), passes()); }

std::vector<Workload> Workload::on_critical_ranks() const {
  const int64_t size = layout.pipeline_parallel;
  if (size == 1 || stage) return {*this};
  // A model that is too deep to build is cut evenly.
  std::vector<double> blocks(size, layers() / static_cast<double>(size));
  if (model.layers <= TransformerConfig::kMaxLayers) {
    const std::vector<size_t> starts = cut_by_cost(LanguageModel::layer_costs(model), layout.stages());
    std::ranges::fill(blocks, 0);
    for (int64_t each = 0; each < layout.stages(); ++each)
      blocks[each % size] += static_cast<double>(starts[each + 1] - starts[each]);
    --blocks.back();  // the head
  }
  std::vector<Workload> all;
  for (const int64_t rank : std::set<int64_t>{0, std::ranges::max_element(blocks) - blocks.begin(), size - 1})
    all.emplace_back(*this).stage = {rank, blocks[rank], rank == 0, rank == size - 1};
  return all;
}

double Workload::passes_held() const {
  if (!stage) return 1;
  return static_cast<double>(
             tapes_held({layout.pipeline_parallel, layout.virtual_stages, passes()}, stage->rank)) /
         static_cast<double>(layout.virtual_stages);
}

double Workload::slices() const {
  const auto usual = static_cast<double>(layout.slices(ranks));
  if (layout.expert_parallel == 1) return usual;
  const double experts = layers() * expert_elements();
  return elements() /
         ((elements() - experts) / usual + experts / static_cast<double>(layout.expert_slices(ranks)));
}

double Workload::mlps(double with_experts) const {
  if (model.experts.count == 0) return 1;
  return share_with_experts() * with_experts + (1 - share_with_experts()) *
                                                   static_cast<double>(model.mlp_units()) /
                                                   static_cast<double>(model.expert_units());
}

double Workload::expert_elements() const {
  const auto [qkv, attention_out, mlp_in, mlp_out] = block();
  return (mlps_held() - mlps(0)) * (mlp_in.elements() + mlp_out.elements());
}

Heads Workload::own_heads() const {
  const Heads all = model.attention_heads();
  const int64_t parts = layout.tensor_parallel * layout.context_parallel;
  return {all.queries / parts, std::max<int64_t>(all.keys / parts, 1), all.size};
}

double Workload::travelling_bytes() const {
  const OperandSpec& weight = precision.recipe.forward.right;
  const bool as_codes = shards_weights() && weight.format.tensor_scale == TensorScale::delayed &&
                        weight.format.element.bits == 8 && std::ranges::all_of(block(), [](const Matrix& m) {
                          return std::fmod(m.outputs, 32) + std::fmod(m.inputs, 32) == 0;
                        });
  return as_codes ? 1 : compute_bytes();
}

bool Workload::keeps_head_on(Device device) const {
  return shards_weights() && model.is_tied() && (embeds() || has_head()) && !frozen &&
         WeightGathers::keeps_tied_on(device);
}

std::array<Matrix, 4> Workload::block() const {
  const auto part = [&](int64_t size) { return static_cast<double>(parts_of(size, layout.tensor_parallel)); };
  const Heads heads = model.attention_heads();
  const double hidden = part(model.expert_units());
  return {{{part(heads.columns()), width()},
           {width(), part(heads.query_columns())},
           {static_cast<double>(layer_spec(model, 0).mlp_sections()) * hidden, width()},
           {width(), hidden}}};
}

double Workload::block_elements() const {
  const auto [qkv, attention_out, mlp_in, mlp_out] = block();
  const double router = share_with_experts() * static_cast<double>(model.experts.count) * width();
  return qkv.elements() + attention_out.elements() + router +
         mlps_held() * (mlp_in.elements() + mlp_out.elements());
}

double Workload::table_elements() const {
  const int tables = (embeds() ? 1 : 0) + (has_head() && !(embeds() && model.is_tied()) ? 1 : 0);
  return tables * head().elements() + (embeds() && family_of(model.arch).learns_positions
                                           ? static_cast<double>(model.context) * width()
                                           : 0);
}

double Workload::vector_elements() const {
  const auto [qkv, attention_out, mlp_in, mlp_out] = block();
  const LayerSpec spec = layer_spec(model, 0);
  return ((spec.branch_norms ? 4 : 2) * layers() + 1) * width() *
             (spec.norm.kind == NormOptions::Kind::layer ? 2 : 1) +
         layers() * ((spec.head_norms ? 2 * static_cast<double>(model.attention_heads().size) : 0) +
                     (spec.qkv_bias ? qkv.outputs : 0) + (spec.attention_out_bias ? width() : 0) +
                     (spec.mlp_bias ? mlps_held() * (mlp_in.outputs + width()) : 0));
}

double Workload::mean_keys() const {
  if (model.sliding_window == 0) return static_cast<double>(context) / 2;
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
