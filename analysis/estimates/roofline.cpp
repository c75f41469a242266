#include "analysis/estimates/roofline.h"

#include <algorithm>
#include <cmath>

#include "core/named_table.h"
#include "kernels/cuda/gemm_route.h"
#include "models/family.h"
#include "optim/rules/muon.h"

namespace mantissa::estimates {
namespace {

// The figures are for the SXM boards, except for the L40S. Each GPU is assumed to have one network port of
// its generation's usual speed.
constexpr auto kGpus = std::to_array<GpuSheet>({
    {"a100", 80, 79, 19.5, 156, 312, 0, 0, 2039, 300, 25},
    {"l40s", 89, 44, 91.6, 183, 362, 733, 0, 864, 32, 25},
    {"h100", 90, 79, 67, 495, 989, 1979, 0, 3350, 450, 50},
    // The 96 GB part with slower memory. Its peaks are not published, so these are the H100's times 500 W /
    // 700 W.
    {"h100-hbm2e", 90, 94, 48, 354, 706, 1414, 0, 2400, 450, 50},
    {"h200", 90, 139, 67, 495, 989, 1979, 0, 4800, 450, 50},
    {"b200", 100, 178, 75, 1125, 2250, 4500, 9000, 7700, 900, 50},
});

constexpr double kGiga = 1e9;
constexpr double kSecondsPerHop = 5e-6;  // the latency of each level of a collective's tree

double others_share(double ranks) { return (ranks - 1) / ranks; }
double shard_ranks(const Workload& work) { return static_cast<double>(work.layout.slices(work.ranks)); }
double copies_of(const Workload& work) {
  return static_cast<double>(work.layout.gradient_ranks(work.ranks)) / shard_ranks(work);
}
double forward_runs(const Workload& work) { return work.layout.recompute ? 2 : 1; }
// Tensor-parallel all-reduces per micro-batch. Every block has two in forward and two in backward, even the
// first, whose input needs a gradient too. Sequence parallelism sends the same bytes, and gathers two inputs
// again in backward, each of which is half an all-reduce.
double activation_sums(const Workload& work) {
  return work.layers() * (2 * (forward_runs(work) + 1) + (work.layout.splits_stream() ? 1 : 0));
}
// Each block trades there and back, in every forward and in backward.
double all_to_alls(const Workload& work) { return work.layers() * 2 * (forward_runs(work) + 1); }

class Kernels {
 public:
  Kernels(const Workload& work, const GpuSheet& gpu) : work_(work), gpu_(gpu) {}

  double pass() const {
    const Recipe& recipe = work_.precision.recipe;
    const GemmSpec plain{{work_.precision.fallback}, {work_.precision.fallback}};
    const auto [qkv, attention_out, mlp_in, mlp_out] = work_.block();
    const double runs = forward_runs(work_);
    double block = 0;
    for (size_t index = 0; const Matrix& matrix : work_.block()) {
      const bool in_mlp = index++ >= 2;
      const double copies = in_mlp ? work_.mlps_held() : 1,
                   rows = tokens_ * (in_mlp ? work_.mlp_runs() : 1) / copies;
      block +=
          copies * (runs * gemm(matrix, recipe.forward, rows) + gemm(matrix, recipe.input_gradient, rows) +

                    // The weight's gradient is read and written in FP32, which limits a GEMM of few tokens.
                    std::max(gemm(matrix, recipe.weight_gradient, rows), moving(8 * matrix.elements())));
      if (recipe.forward.left.format.element.packed())
        block += moving(copies * rows * (runs * matrix.inputs + matrix.outputs) * (bytes_ + 2));
    }
    // Dispatching, joining and combining each read and write the experts' rows.
    block += moving(work_.share_with_experts() * (runs + 1) * 6 * tokens_ * work_.mlp_runs() * work_.width() *
                    bytes_);
    // Causal attention runs two GEMMs in forward and five in backward, each over the keys that a query sees.
    const GemmSpec in_compute{{{element_of(work_.precision.compute)}},
                              {{element_of(work_.precision.compute)}}};
    block += (2 * runs + 5) * tokens_ * 2 * work_.mean_keys() * attention_out.inputs /
             (gpu_.attention * gpu_.peak_for(in_compute));
    const double stream = work_.stream_bytes();
    // In backward, the branch and the residual stream share one gradient tensor if they have the same dtype.
    const double norms = 2 * work_.width() * work_.stream_share() *
                         (runs * 2 * (stream + bytes_) + 3 * stream + (stream == bytes_ ? 1 : 2) * bytes_);
    const double activation = work_.precision.gemm_epilogues && !layer_spec(work_.model, 0).activation.gated
                                  ? (runs + 1) * mlp_in.outputs
                                  : (runs + 2) * mlp_in.outputs + (runs + 1) * mlp_out.inputs;
    block += moving(tokens_ * (norms + work_.mlp_runs() * activation * bytes_));
    if (!work_.has_head()) return work_.layers() * block;
    return work_.layers() * block +
           3 * gemm(work_.head(), work_.precision.quantized_head ? recipe.forward : plain, tokens_) +
           moving(tokens_ * work_.head().outputs * (2 * work_.logit_bytes() + bytes_));
  }

  // The optimiser moves 36 bytes of FP32 per element: the gradient is zeroed, read for its norm and read
  // again, and the master and both moments are read and written.
  // Lean state is also decoded before that and encoded after it, which moves 34 more.
  double update() const {
    const double each = 36 + bytes_ + (work_.state == OptimizerState::lean ? 34 : 0);
    return moving(work_.elements() / work_.slices() * each) +
           (work_.gathered_elements() > 0 ? orthogonalizing() : 0);
  }

 private:
  double moving(double bytes) const { return bytes / (gpu_.memory * kGiga); }

  // The ranks share Muon's matrices. Fused layers count as one here, which overestimates a little.
  double orthogonalizing() const {
    const GemmSpec in_compute{{{element_of(work_.precision.compute)}},
                              {{element_of(work_.precision.compute)}}};
    double flops = 0;
    for (size_t index = 0; const Matrix& matrix : Workload{work_.model, {}}.block())
      flops += (index++ < 2 ? 1 : work_.mlps(static_cast<double>(work_.model.experts.count))) *
               MuonRule::flops_for(matrix.outputs, matrix.inputs);
    return flops *
           std::max(static_cast<double>(work_.model.layers) / static_cast<double>(work_.ranks), 0.25) /
           gpu_.peak_for(in_compute);
  }

  double gemm(const Matrix& matrix, const GemmSpec& spec, double rows) const {
    const double bytes =
        (matrix.elements() + rows * matrix.inputs) * bytes_per_value(spec.right.format, matrix.inputs) +
        rows * matrix.outputs * bytes_;
    return std::max(2 * rows * matrix.elements() / gpu_.peak_for(spec), moving(bytes));
  }

  const Workload& work_;
  const GpuSheet& gpu_;
  double tokens_ = work_.pass_tokens();
  double bytes_ = work_.compute_bytes();
};

// The seconds that `count` collectives take to send `bytes` in all, among `size` ranks that are `stride`
// apart. The ranks of a group that share a node pool their network ports.
double on_the_wire(double bytes, double count, double size, double stride, const GpuSheet& gpu) {
  const double in_a_node = std::max(std::floor(kGpusPerNode / stride), 1.0);
  const double speed = size <= in_a_node ? gpu.link : std::min(gpu.link, gpu.network * in_a_node);
  return bytes / (speed * kGiga) + count * kSecondsPerHop * std::ceil(std::log2(size));
}

// In an all-to-all or between stages, each rank's bytes leave a node through its own port.
double rank_to_rank(double bytes, double count, double size, double stride, const GpuSheet& gpu) {
  if (size == 1) return 0;
  const double in_a_node = std::clamp(std::floor(kGpusPerNode / stride), 1.0, size);
  const double leaving = (size - in_a_node) / (size - 1);
  return bytes * std::max((1 - leaving) / gpu.link, leaving / gpu.network) / kGiga + count * kSecondsPerHop;
}

Traffic sent_by(const Workload& work, Device device) {
  const auto passes = static_cast<double>(work.passes());
  const auto wire = static_cast<double>(size_of(work.layout.gradient_wire));
  const double vectors = work.vector_elements();
  const double matrices = work.elements() - vectors;
  double gathered = matrices * work.compute_bytes();
  if (work.shards_weights()) {
    // A block's weights are all-gathered for forward and again for backward, except that recomputation keeps
    // the last block's. The embeddings and the head are gathered for each use or, if kept, once a step.
    const double kept = work.keeps_head_on(device) ? work.head().elements() : 0;
    const double tables =
        work.table_elements() + (work.model.is_tied() ? work.head().elements() : 0) - 2 * kept;
    gathered = kept * work.compute_bytes() + passes * ((2 * work.layers() - (work.layout.recompute ? 1 : 0)) *
                                                           work.block_elements() * work.travelling_bytes() +
                                                       tables * work.compute_bytes());
  }
  const double tokens = static_cast<double>(work.share()) * work.positions(),
               stream = tokens * work.width() * work.compute_bytes();
  // Muon all-gathers each matrix's momentum in FP32, and all-reduces its direction over all ranks.
  const auto parts = static_cast<double>(work.layout.tensor_parallel);
  const auto contexts = static_cast<double>(work.layout.context_parallel),
             experts = static_cast<double>(work.layout.expert_parallel);
  const auto stage_ranks =
      static_cast<double>(work.ranks) / static_cast<double>(work.layout.pipeline_parallel);
  const double for_muon = 4 * work.gathered_elements() *
                          (others_share(work.slices()) + parts - 1 + 2 * parts * others_share(stage_ranks));
  const double in_experts = work.layers() * work.expert_elements(), usual = work.elements() - in_experts;
  const auto expert_slices = static_cast<double>(work.layout.expert_slices(work.ranks));
  const Heads heads = work.own_heads();
  return {.weights = others_share(work.slices()) * (gathered + vectors * 4) + for_muon,
          .gradients = others_share(work.slices()) *
                       ((work.shards_gradients() ? passes : 1) * matrices + vectors) * wire,
          .gradient_copies =
              2 * wire *
              (others_share(copies_of(work)) * usual / shard_ranks(work) +
               others_share(stage_ranks / parts / experts / expert_slices) * in_experts / expert_slices),
          .activations = 2 * others_share(parts) * activation_sums(work) * stream,
          .between_stages = work.stage ? 2 * static_cast<double>(work.layout.virtual_stages) * tokens *
                                             work.stream_share() * work.width() * work.stream_bytes()
                                       : 0,
          .for_heads = (contexts - 1) * all_to_alls(work) / 2 * tokens *
                       static_cast<double>(heads.columns() + heads.query_columns()) * work.compute_bytes(),
          .for_experts = others_share(experts) * all_to_alls(work) * work.share_with_experts() *
                         static_cast<double>(work.model.experts.active) * stream};
}

StepTime time_of(const Workload& work, const GpuSheet& gpu) {
  const Kernels kernels(work, gpu);
  const Traffic traffic = sent_by(work, Device::cuda);
  const auto passes = static_cast<double>(work.passes());
  const auto parts = static_cast<double>(work.layout.tensor_parallel);
  const double units = (2 + 2 * work.mlps_held()) * work.layers() + 2;
  const double rounds = (work.shards_weights() ? 2 * passes : 1) + (work.shards_gradients() ? passes : 1);
  const double slices =
      on_the_wire(traffic.weights + traffic.gradients, rounds * units, shard_ranks(work), parts, gpu);
  const double copies = on_the_wire(traffic.gradient_copies, work.slices() * parts > 1 ? 2 * units : 16,
                                    copies_of(work), parts * shard_ranks(work), gpu);
  const Layout& layout = work.layout;
  const auto stages = static_cast<double>(layout.pipeline_parallel),
             chunks = static_cast<double>(layout.virtual_stages);
  const double layers = on_the_wire(traffic.activations, passes * activation_sums(work), parts, 1, gpu) +
                        rank_to_rank(traffic.for_heads, passes * all_to_alls(work),
                                     static_cast<double>(layout.context_parallel), parts, gpu) +
                        rank_to_rank(traffic.for_experts, passes * all_to_alls(work),
                                     static_cast<double>(layout.expert_parallel), parts, gpu) +
                        rank_to_rank(traffic.between_stages, 2 * passes * chunks, stages,
                                     static_cast<double>(work.ranks) / stages, gpu);
  // A collective that runs once a step can overlap with only one micro-batch. The all-reduce across replicas
  // overlaps with backward only if nothing is sharded.
  const double hidden = work.slices() > 1
                            ? std::min(slices, (work.shards_gradients() ? passes : 1) * kernels.pass())
                            : std::min(copies, kernels.pass() * 2 / 3);
  // A teacher runs only forward, which is about a third of a pass.
  const double teacher = work.teacher && work.has_head() ? Kernels(work.of_teacher(), gpu).pass() / 3 : 0;
  // An interleaved schedule takes as long as it would with whole groups of micro-batches.
  const double pass =
      kernels.pass() + teacher + (layers + (work.shards_gradients() ? slices - hidden : 0)) / passes;
  const double padding = chunks > 1 ? std::ceil(passes / stages) * stages - passes : 0;
  const double bubble = work.stage ? (stages - 1 + padding * (chunks - 1)) / chunks * pass : 0;
  return {passes * (kernels.pass() + teacher) + kernels.update(), slices + copies + layers,
          slices + copies + layers - hidden, bubble};
}

}  // namespace

double GpuSheet::peak_for(const GemmSpec& gemm) const {
  const std::array by_route{fp32, tf32, bf16, bf16, fp8, fp8, fp8, fp8, fp4};
  return 1e12 * by_route.at(static_cast<size_t>(
                    cuda::choose_gemm_route(gemm.left.format, gemm.right.format, capability)));
}

const GpuSheet& gpu_named(std::string_view name) { return row_named(kGpus, name, "`gpu`"); }

GpuSheet GpuSheet::sustained() const {
  // The first three are the rates of docs/gpu-budgets.md. The other two are assumed.
  constexpr double kWide = 0.73, kPacked = 0.63, kMemory = 0.9, kWire = 0.8, kAttention = 0.7;
  return {name,          capability,    usable_gib,       fp32 * kWide, tf32 * kWide,    bf16 * kWide,
          fp8 * kPacked, fp4 * kPacked, memory * kMemory, link * kWire, network * kWire, kAttention};
}

Traffic traffic_of(const Workload& work, Device device) {
  Traffic busiest;
  for (const Workload& own : work.on_critical_ranks())
    busiest = std::ranges::max(busiest, sent_by(own, device), {}, &Traffic::total);
  return busiest;
}

StepTime step_time(const Workload& work, const GpuSheet& gpu) {
  StepTime slowest;
  for (const Workload& own : work.on_critical_ranks())
    slowest = std::ranges::max(slowest, time_of(own, gpu), {}, &StepTime::total);
  return slowest;
}

}  // namespace mantissa::estimates
