#pragma once

// Describes a transformer's training on its busiest rank, by sizes alone. The sizes are doubles, because they
// are also needed for models that are far too large to build.

#include <array>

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

  // The sequences that this rank takes in a step, the sequences in its largest micro-batch, and the number of
  // micro-batches.
  int64_t share() const;
  int64_t pass() const;
  int64_t passes() const;
  double pass_tokens() const { return static_cast<double>(pass()) * static_cast<double>(context); }

  double layers() const { return static_cast<double>(model.layers); }
  double width() const { return static_cast<double>(model.width); }
  double slices() const { return static_cast<double>(layout.slices(ranks)); }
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
  std::array<Matrix, 4> block() const;
  Matrix head() const { return {static_cast<double>(model.vocab), width()}; }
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
};

// The bytes that a value takes in `format`, including its share of the scales, in rows of `row_length`.
double bytes_per_value(const QuantSpec& format, double row_length);

}  // namespace mantissa::estimates
