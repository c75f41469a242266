#pragma once

// Describes a transformer's training on its busiest rank, by sizes alone. The sizes are doubles, because they
// are also needed for models that are far too large to build.

#include <array>
#include <cmath>
#include <vector>

#include "models/model_folder.h"
#include "models/transformer_config.h"
#include "optim/options.h"
#include "parallel/layout.h"
#include "precision/precision.h"

namespace mantissa::estimates {

struct Matrix {
  double outputs, inputs;

  double elements() const { return outputs * inputs; }
};

// A model whose own weights are not trained.
struct Frozen {
  std::optional<double> packed_bytes{};  // bytes per weight in the blocks, if those weights are packed
  int64_t adapter_rank = 0;

  static Frozen of(const ModelFolder& folder);
};

struct Teacher {
  TransformerConfig model;
  Frozen frozen;
};

// What one rank of a pipeline holds.
struct StageShare {
  int64_t rank;
  double blocks;
  bool embeds, has_head;
};

struct Workload {
  TransformerConfig model;
  Precision precision;
  int64_t context = 64;
  int64_t batch = 1;
  int64_t micro_batch = 0;
  int64_t ranks = 1;
  Layout layout{};
  std::optional<Frozen> frozen{};
  bool monitors = false;
  std::string optimizer = "adamw";
  OptimizerState state = OptimizerState::fp32;
  std::optional<Teacher> teacher{};
  std::optional<StageShare> stage{};  // unset for the whole model

  // The work of those of a pipeline's ranks that may be the fullest or the slowest, or else just this.
  std::vector<Workload> on_critical_ranks() const;

  // The sequences that this rank takes in a step, the sequences in its largest micro-batch, and the number of
  // micro-batches.
  int64_t share() const;
  int64_t pass() const;
  int64_t passes() const;
  // The tokens of a micro-batch that this rank's split layers take, and the share of them in its residual
  // stream.
  double pass_tokens() const { return static_cast<double>(pass()) * positions(); }
  double positions() const {
    return std::ceil(static_cast<double>(context) / static_cast<double>(layout.context_parallel));
  }
  double stream_share() const {
    return layout.splits_stream() ? 1 / static_cast<double>(layout.tensor_parallel) : 1;
  }
  // The most micro-batches that it holds at once, counted as if each had passed all its blocks.
  double passes_held() const;

  double layers() const { return stage ? stage->blocks : static_cast<double>(model.layers); }
  bool embeds() const { return !stage || stage->embeds; }
  bool has_head() const { return !stage || stage->has_head; }
  double width() const { return static_cast<double>(model.width); }
  // By how much sharding divides this rank's elements. Experts may have fewer slices than the rest.
  double slices() const;
  double compute_bytes() const { return static_cast<double>(size_of(precision.compute)); }
  double logit_bytes() const { return static_cast<double>(size_of(precision.logits)); }
  double stream_bytes() const { return static_cast<double>(size_of(precision.residual)); }
  // Whether the gradients, or the weights, are sharded, and so are whole only while in use.
  bool shards_gradients() const { return slices() > 1 && layout.shard >= Shard::gradients; }
  bool shards_weights() const { return slices() > 1 && layout.shard == Shard::full; }
  // Bytes per element of a block's weight in an all-gather.
  double travelling_bytes() const;
  // Whether the tied embedding stays gathered, although the other weights are gathered for each use.
  bool keeps_head_on(Device device) const;

  // This rank's tensor-parallel parts of a block's matrices, in the order in which forward uses them.
  // The last two are an expert's, if there are experts.
  std::array<Matrix, 4> block() const;
  // How many times the mean block runs those two for a token, and how many of them it has on this rank.
  double mlp_runs() const { return mlps(static_cast<double>(model.experts.active)); }
  double mlps_held() const {
    return mlps(static_cast<double>(model.experts.count) / static_cast<double>(layout.expert_parallel));
  }
  double share_with_experts() const {
    return static_cast<double>(model.layers_with_experts()) / static_cast<double>(model.layers);
  }
  double expert_elements() const;
  Matrix head() const { return {std::ceil(static_cast<double>(model.vocab) * stream_share()), width()}; }
  // The query and key heads that this rank attends with.
  Heads own_heads() const;
  // Element counts on this rank before sharding: for one block's matrices, for the embeddings and the head,
  // and for the norms and biases.
  double block_elements() const;
  double table_elements() const;
  double vector_elements() const;
  double elements() const { return layers() * block_elements() + table_elements() + vector_elements(); }

  // How many keys a query sees, on average over the layers and positions.
  double mean_keys() const;
  // The teacher's forward on one micro-batch. Every rank holds the whole teacher.
  Workload of_teacher() const;
  bool has_lean_masters() const { return state == OptimizerState::lean && precision.compute != DType::fp32; }
  // The elements on this rank, before sharding, whose rule gathers whole matrices.
  double gathered_elements() const { return optimizer == "muon" ? layers() * block_elements() : 0; }
  // The bytes that this rank keeps beside its masters, if they are held in `form`: the optimiser's, and
  // OsciReset's.
  double state_bytes(OptimizerState form) const;
  // The mean over the blocks of a count that is 1 for a dense MLP, weighted by its width.
  double mlps(double with_experts) const;
};

// The bytes that a value takes in `format`, including its share of the scales, in rows of `row_length`.
double bytes_per_value(const QuantSpec& format, double row_length);

}  // namespace mantissa::estimates
