#include "analysis/estimates/memory.h"

#include <algorithm>
#include <cmath>

#include "autograd/loss.h"
#include "kernels/cpu/gemm_route.h"
#include "kernels/cpu/gemm_tiling.h"
#include "kernels/cuda/cudnn_workspace.h"
#include "models/family.h"
#include "nn/experts.h"
#include "optim/optimizer.h"
#include "parallel/gradient_sums.h"
#include "parallel/mpi_communicator.h"
#include "parallel/weight_gathers.h"

namespace mantissa::estimates {
namespace {

constexpr double kFp32 = 4;
constexpr double kCublasLtWorkspace = 32 << 20;

Memory operator+(const Memory& a, const Memory& b) {
  return {a.weights + b.weights,     a.masters + b.masters,         a.moments + b.moments,
          a.gradients + b.gradients, a.activations + b.activations, a.workspace + b.workspace};
}

// Estimates the memory that is held all the time (`lasting`), and what each moment that could be the peak
// adds to it (the `in_*` functions).
class Sizes {
 public:
  Sizes(const Workload& work, Device device) : work_(work), recipe_(work.precision.recipe), device_(device) {}

  Memory lasting(bool training) const {
    if (work_.frozen) return lasting_when_frozen(*work_.frozen, training);
    const double slice = work_.elements() / work_.slices();
    const double matrices = work_.elements() - work_.vector_elements();
    const double kept = keeps_head_ ? work_.head().elements() : 0;
    Memory memory{
        .weights = work_.vector_elements() * kFp32 +
                   (kept + (matrices - kept) / (work_.shards_weights() ? work_.slices() : 1)) * compute_ +
                   quantised_weights(training),
        .masters = work_.has_lean_masters() ? matrices / work_.slices() : slice * kFp32};
    // In FP32 the masters are a slice of the weights, so they must not be counted twice.
    if (compute_ == kFp32) memory.weights -= memory.masters;
    if (!training) return memory;
    memory.moments = work_.state_bytes(work_.state);
    memory.gradients =
        (work_.shards_gradients() ? work_.vector_elements() + matrices / work_.slices() : work_.elements()) *
        kFp32;
    const double sequences = static_cast<double>(work_.share());
    memory.activations = 2 * sequences * static_cast<double>(work_.context) * sizeof(int32_t);
    return memory;
  }

  Memory in_the_head(bool training) const {
    if (!work_.has_head()) return {};
    if (work_.layout.splits_stream()) return in_the_split_head();
    const double vocab = work_.head().outputs;
    const double most_rows =
        std::floor(static_cast<double>(Logits::chunk_on(device_)) * kFp32 / logits_ / vocab);
    const double rows = tokens_ / std::ceil(tokens_ / std::max(most_rows, 1.0));
    const double rounded = rounded_in_the_head(training);
    // The logits' gradient overwrites the logits if both have the same dtype.
    const double gradient = (logits_ == compute_ ? 0 : compute_) + rounded +
                            (work_.precision.quantized_head ? decoded(recipe_.input_gradient.left) : 0);
    // A CPU emulates fast accumulation with FP32 sums for the whole result, which are freed before backward.
    const double sums =
        !on_gpu() && work_.precision.quantized_head && recipe_.forward.fast_accumulation ? kFp32 : 0;
    // If the logits fit in one chunk, the head's rounded weight is freed before its gradient is allocated.
    Memory memory{
        .weights =
            gathered(keeps_head_ ? 0 : work_.head().elements() * (compute_ + (rows < tokens_ ? rounded : 0))),
        .activations =
            rows * (vocab * (logits_ + std::max(training ? gradient : 0, sums)) + width_ * rounded)};
    if (work_.teacher)
      memory.activations +=
          rows * vocab * kFp32 + tokens_ * static_cast<double>(work_.teacher->model.width) * compute_;
    if (!training) return memory;
    memory.gradients = work_.shards_gradients() && !work_.frozen ? work_.head().elements() * kFp32 : 0;
    memory.activations += tokens_ * (saved_by_all_blocks() + width_ * (stream_ + 2 * compute_));
    return memory;
  }

  // The loss over a part of the vocabulary is composed of several ops, each with a result as large as the
  // logits.
  Memory in_the_split_head() const {
    const double columns = work_.teacher ? static_cast<double>(work_.model.vocab) : work_.head().outputs;
    const double rows =
        std::clamp(std::floor(static_cast<double>(Logits::chunk_on(device_)) / 4 / columns), 1.0, tokens_);
    return {.weights = gathered(keeps_head_ ? 0 : work_.head().elements() * compute_),
            .gradients = work_.shards_gradients() && !work_.frozen ? work_.head().elements() * kFp32 : 0,
            .activations = rows * columns * 4 * kFp32 +
                           tokens_ * (saved_by_all_blocks() + own_width_ * (stream_ + compute_) +
                                      2 * width_ * compute_)};
  }

  // The peak comes in the MLP's backward, where the gradients before and after the activation are both live.
  Memory in_the_last_block(int capability) const {
    const double packed =
        rounds_again(recipe_.input_gradient.left.format)
            ? bytes_of(recipe_.input_gradient.left) * orientations(recipe_.input_gradient.left)
            : 0;
    const double rotated =
        recipe_.input_gradient.rotation.size > 1 || recipe_.weight_gradient.rotation.size > 1 ? kFp32 : 0;
    const double saved = saved_by_all_blocks() + (work_.layout.recompute ? saved_by_a_block() : 0);
    const double transient =
        own_width_ * (stream_ + (compute_ == stream_ ? 0 : compute_)) + gathered_in_backward() +
        one_mlp_ * std::max((hidden_ + widest_) * compute_,
                            widest_ * (packed + std::max(decoded(recipe_.input_gradient.left), rotated)) +
                                width_ * (compute_ + decoded(recipe_.weight_gradient.right)));
    const double tied = work_.model.is_tied() && !work_.stage ? work_.head().elements() : 0;
    const double open =
        tied + block_[3].elements() * static_cast<double>(1 + GradientSums::most_in_flight_on(device_));
    return {.weights = gathered(largest_ * (work_.travelling_bytes() + quantised_again())),
            .gradients = work_.shards_gradients() && !work_.frozen ? open * kFp32 : 0,
            .activations = tokens_ * (saved + transient),
            .workspace = attention_workspace(capability) + largest_ * decoded(recipe_.forward.right)};
  }

  Memory in_a_forward_block() const {
    return {.activations = tokens_ * (3 * width_ * stream_ +
                                      (2 * width_ + block_[0].outputs + one_mlp_ * (widest_ + hidden_) +
                                       (has_experts_ ? 3 * work_.mlp_runs() * width_ : 0)) *
                                          compute_)};
  }

  Memory in_the_largest_sum() const {
    if (work_.frozen) return {};
    const double largest = work_.slices() == 1 && work_.layout.tensor_parallel == 1 && !on_gpu()
                               ? work_.elements()
                               : std::max(largest_, table_);
    const bool narrow =
        work_.layout.gradient_wire != DType::fp32 && work_.layout.gradient_ranks(work_.ranks) > 1;
    const double round = on_gpu() || work_.ranks == work_.layout.pipeline_parallel
                             ? 0
                             : std::min(largest, static_cast<double>(kMpiRoundElements)) * kFp32 *
                                   (work_.ranks == 2 ? 0.5 : 1);
    return {.gradients = work_.shards_gradients() ? largest * kFp32 : 0,
            .workspace = round + (narrow ? largest * 2 : 0)};
  }

  // The monitor keeps a copy of the master weights while they are updated.
  Memory in_the_update() const {
    const double masters = work_.has_lean_masters() && !work_.frozen
                               ? kFp32 * work_.elements() / work_.slices()
                               : lasting(true).masters;
    const double chunk = std::min(static_cast<double>(Optimizer::lean_chunk_on(device_)),
                                  std::max(largest_, work_.head().elements()));
    const double decoded = work_.state == OptimizerState::lean ? 3 * kFp32 * chunk : 0;
    // Muon holds a whole matrix's proposal and direction, and two iterates.
    const double whole =
        work_.gathered_elements() > 0 ? largest_ * static_cast<double>(work_.layout.tensor_parallel) : 0;
    return {.workspace = (work_.monitors ? masters : 0) + std::max(decoded, whole * 2 * (kFp32 + compute_))};
  }

  // Saving gathers one whole matrix at a time. GPT-2's are stored transposed, which takes another copy.
  Memory in_the_export() const {
    const auto parts = static_cast<double>(work_.layout.tensor_parallel);
    const double gathering =
        (work_.slices() > 1 || work_.has_lean_masters() ? 1 : 0) + (parts > 1 ? 2 * parts : 0);
    const double writing =
        std::min(gathering, parts) + (family_of(work_.model.arch).stores_transposed ? parts : 0);
    // Every rank gets each matrix, even of another stage.
    const double copies = work_.slices() > 1 || work_.has_lean_masters() || work_.stage ? 1 : 0;
    const double table = static_cast<double>(work_.model.vocab) * width_ *
                         (work_.layout.splits_stream() ? 2 + copies / parts : copies);
    return {.workspace = kFp32 * std::max(largest_ * std::max(gathering, writing), table)};
  }

  // Each CPU thread keeps a buffer for a tile of the GEMM's result, or for a panel of an operand.
  double gemm_workspace(int threads) const {
    if (on_gpu()) return kCublasLtWorkspace;
    const cpu::GemmRoute route =
        cpu::choose_gemm_route(recipe_.forward.left.format, recipe_.forward.right.format, true);
    // The head takes our FP32 kernel wherever the layers take that for integers, whose panels are smaller.
    const bool own_kernel = route == cpu::GemmRoute::own_fp32 || route == cpu::GemmRoute::own_integers;
    const double long_side = std::max({tokens_, widest_, work_.head().outputs});
    const double short_side = std::min(std::max(tokens_, width_), std::max(widest_, work_.head().outputs));
    if (!own_kernel)
      return kFp32 * std::min(threads * std::min(long_side, 512.0) * std::min(short_side, 512.0),
                              long_side * short_side);
    const double panels =
        std::min(static_cast<double>(cpu::panel_bytes()),
                 kFp32 * std::min(widest_, 1024.0) * std::min(std::max(tokens_, width_), 384.0));
    const double partial_sums =
        compute_ < kFp32 && widest_ > 384 ? std::min(tokens_, 1536.0 * threads) * std::min(width_, 320.0) : 0;
    return threads * panels + partial_sums * kFp32;
  }

 private:
  bool on_gpu() const { return device_ == Device::cuda; }
  Memory lasting_when_frozen(const Frozen& frozen, bool training) const {
    const double matrices = work_.layers() * work_.block_elements() * frozen.packed_bytes.value_or(compute_) +
                            work_.table_elements() * compute_;
    double adapters = 0;
    for (size_t index = 0; const Matrix& matrix : block_)
      adapters += (index++ < 2 ? 1 : work_.mlps_held()) * work_.layers() *
                  static_cast<double>(frozen.adapter_rank) * (matrix.inputs + matrix.outputs);
    return {.weights = work_.vector_elements() * kFp32 +
                       matrices / (work_.shards_weights() ? work_.slices() : 1) +
                       (frozen.packed_bytes ? 0 : quantised_weights(training)),
            .masters = adapters * kFp32 / work_.slices(),
            .moments = Optimizer::bytes_per_weight("adamw", work_.state) * adapters / work_.slices(),
            .gradients = adapters * kFp32};
  }

  double bytes_of(const OperandSpec& operand) const { return bytes_per_value(operand.format, width_); }
  bool rounds_again(const QuantSpec& format) const {
    return format.element != element_of(work_.precision.compute);
  }
  double quantised_again() const {
    return rounds_again(recipe_.forward.right.format) && work_.travelling_bytes() > 1
               ? bytes_of(recipe_.forward.right)
               : 0;
  }

  double orientations(const OperandSpec& operand) const {
    return operand.format != operand.format.transposed() || (on_gpu() && operand.format.element.packed()) ? 2
                                                                                                          : 1;
  }

  // Bytes per element of the rounded copies of the head's operands, which are held beside the originals.
  double rounded_in_the_head(bool training) const {
    const OperandSpec& weight = recipe_.forward.right;
    if (work_.precision.quantized_head && rounds_again(weight.format))
      return bytes_of(weight) * (training ? orientations(weight) : 1);
    return rounds_again(work_.precision.fallback) ? kFp32 : 0;
  }

  // Bytes per element of the BF16 copy that a library's GEMM needs if it cannot read the operand's format.
  double decoded(const OperandSpec& operand) const {
    if (!operand.format.element.packed()) return 0;
    if (on_gpu())
      return operand.format.block_scale == BlockScale::none || operand.format.block.columns % 128 == 0 ? 0
                                                                                                       : 2;
    return cpu::choose_gemm_route(operand.format, operand.format, true) == cpu::GemmRoute::onednn_bf16 ? 2
                                                                                                       : 0;
  }

  double quantised_weights(bool training) const {
    const double blocks = work_.layers() * work_.block_elements();
    const double head = work_.has_head() ? work_.head().elements() * rounded_in_the_head(training) : 0;
    if (work_.shards_weights())
      return (work_.travelling_bytes() == 1 ? blocks / work_.slices() : 0) + (keeps_head_ ? head : 0);
    return blocks * quantised_again() * (training ? orientations(recipe_.forward.right) : 1) + head;
  }

  // Bytes of all-gathered weights: `in_use`, plus the weights that are prefetched or kept for a second use.
  double gathered(double in_use) const {
    if (!work_.shards_weights()) return 0;
    const double matrices =
        work_.layout.recompute ? 4 : static_cast<double>(WeightGathers::ahead_on(device_));
    const double each = work_.layout.recompute || !has_experts_ ? work_.block_elements() / 4 : largest_;
    return in_use + std::min(each, largest_) * matrices * work_.travelling_bytes();
  }

  // Bytes per token that a block saves for backward: each norm's input, each linear layer's packed input, and
  // the inputs of attention and of the activation.
  double saved_by_a_block() const {
    const double packed = bytes_of(recipe_.weight_gradient.right);
    const double attended = block_[1].inputs;
    // On a GPU, attention also saves its output, unless the next layer has saved that tensor unquantised.
    const double result = on_gpu() && packed != compute_ ? attended : 0;
    const LayerSpec spec = layer_spec(work_.model, 0);
    const double head_inputs = spec.head_norms ? (block_[0].outputs + attended) / 2 : 0;
    const double other_norms =
        (head_inputs + (spec.branch_norms ? 2 * own_width_ : 0)) * compute_ +
        2 * kFp32 * head_inputs / static_cast<double>(work_.model.attention_heads().size);
    // Under sequence parallelism, the layers that gather their input save this rank's tokens of it,
    // unquantised.
    const double normed = work_.layout.splits_stream() ? own_width_ * compute_ : width_ * packed;
    const double in_mlp = hidden_ * packed + widest_ * compute_;
    const double attention = static_cast<double>(work_.own_heads().columns() * work_.layout.context_parallel);
    return 2 * own_width_ * stream_ + other_norms + (4 + heads()) * kFp32 + normed + attended * packed +
           (attention + result) * compute_ +
           (has_experts_ ? saved_by_experts(in_mlp, packed) : normed + in_mlp);
  }

  // The router saves its input in FP32. Each of a token's experts saves its input, and its result for the
  // router's gradient.
  double saved_by_experts(double in_mlp, double packed) const {
    const auto experts = static_cast<double>(work_.model.experts.count);
    const double padding =
        work_.mlps_held() * static_cast<double>(Experts::row_multiple_on(device_)) / 2 / tokens_;
    return (own_width_ + experts) * kFp32 +
           (work_.mlp_runs() + padding) * (width_ * (packed + compute_) + in_mlp + 5 * kFp32);
  }

  // Bytes per token of the whole tensors that backward makes from the ranks' tokens, or for the experts.
  double gathered_in_backward() const {
    return width_ * compute_ *
           ((work_.layout.splits_stream() ? 2 : 0) + (has_experts_ ? work_.mlp_runs() : 0));
  }

  // A pipeline's rank holds several micro-batches, and the messages to and from its neighbours.
  double saved_by_all_blocks() const {
    const double one = work_.layout.recompute
                           ? own_width_ * std::max(work_.layers() * (stream_ + compute_) - compute_, 0.0)
                           : work_.layers() * saved_by_a_block();
    return work_.passes_held() * one + (work_.stage ? own_width_ * stream_ : 0);
  }

  double heads() const {
    return static_cast<double>(work_.model.heads) / static_cast<double>(work_.layout.tensor_parallel);
  }

  double attention_workspace(int capability) const {
    const Heads own = work_.own_heads();
    // Rounded attention holds about five arrays of one sequence's scores.
    if (work_.precision.attention.rounds())
      return 5 * kFp32 * static_cast<double>(own.queries) * std::pow(static_cast<double>(work_.context), 2);
    if (!on_gpu() || compute_ == kFp32) return 0;
    return cuda::estimate_backward_workspace({work_.pass(), work_.context, own.queries, own.keys, own.size},
                                             capability);
  }

  const Workload& work_;
  const Recipe& recipe_;
  Device device_;
  bool keeps_head_ = work_.keeps_head_on(device_);
  std::array<Matrix, 4> block_ = work_.block();
  double compute_ = work_.compute_bytes();
  double logits_ = work_.logit_bytes();
  double stream_ = work_.stream_bytes();
  double tokens_ = work_.pass_tokens();
  double width_ = work_.width();
  double own_width_ = width_ * work_.stream_share();  // of the residual stream, for each of the `tokens_`
  bool has_experts_ = work_.model.experts.count > 0;
  // The share of the tokens that one MLP takes. Experts run one after another.
  double one_mlp_ = has_experts_ ? work_.mlp_runs() / work_.mlps_held() : 1;
  double table_ = work_.embeds() || work_.has_head() ? work_.head().elements() : 0;
  double widest_ = block_[2].outputs;
  double hidden_ = block_[3].inputs;
  double largest_ = std::ranges::max(block_, {}, &Matrix::elements).elements();
};

Memory on_one_rank(const Workload& work, Device device, int threads, int capability) {
  const Sizes sizes(work, device);
  Memory teacher;
  if (work.teacher) {
    const Workload frozen = work.of_teacher();
    teacher = Sizes(frozen, device).lasting(false);
  }
  return teacher + sizes.lasting(true) + Memory{.workspace = sizes.gemm_workspace(threads)} +
         std::ranges::max({sizes.in_the_head(true), sizes.in_the_last_block(capability),
                           sizes.in_the_largest_sum(), sizes.in_the_update(), sizes.in_the_export()},
                          {}, &Memory::total);
}

}  // namespace

Memory training_memory(const Workload& work, Device device, int threads, int capability) {
  Memory fullest;
  for (const Workload& own : work.on_critical_ranks())
    fullest = std::ranges::max(fullest, on_one_rank(own, device, threads, capability), {}, &Memory::total);
  return fullest;
}

double evaluation_bytes(const Workload& work, Device device) {
  const Sizes sizes(work, device);
  return (sizes.lasting(false) + sizes.in_a_forward_block() + sizes.in_the_head(false)).total();
}

}  // namespace mantissa::estimates
