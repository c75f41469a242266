#pragma once

// The options, results and errors of an `Engine`.

#include <functional>
#include <optional>
#include <string>

#include "autograd/loss.h"
#include "core/error.h"
#include "data/batch.h"
#include "optim/options.h"
#include "parallel/layout.h"
#include "precision/precision.h"

namespace mantissa {

struct EngineOptions {
  Precision precision{};
  OptimizerOptions optimizer{};
  // The most samples in one forward pass on one rank. With 0 there is no limit, except that a pipeline makes
  // up to four micro-batches for each of its ranks.
  int64_t micro_batch = 0;
  uint64_t seed = 1;              // of starting values, dropout and stochastic rounding
  LossScaleOptions loss_scale{};  // for precisions that scale the loss
  // How many skipped steps in a row make `step` throw `Diverged`. The default lets the loss scale fall from
  // its maximum to its minimum.
  int64_t max_skips_in_a_row = 25;
  std::optional<Device> device{};  // by default a GPU, if there is one
  Layout layout{};
  // Weights of linear layers that are zero get no gradient, and so stay zero. This preserves a pruned model's
  // sparsity.
  bool keep_zeros = false;
  // On a single GPU, replays steps as a CUDA graph, with bit-identical results. A replay does not call the
  // loss function, so that function must not change; only its batch and the contents of GPU tensors may. Pass
  // batches on the CPU, because a graph is captured only once two consecutive steps start with the same GPU
  // allocations.
  //
  // With sharding on several GPUs, this option promises that all micro-batches use the same layers. The hosts
  // then agree on the order of their collectives only once for each micro-batch.
  bool cuda_graph = false;
  // Each `cross_entropy` also trains against this times the squared log-sum-exp of its logits, which keeps
  // them from drifting (Chowdhery and others, PaLM, 2022). Reported losses leave that term out.
  double z_loss = 0;
  // The weight of the loss that keeps each layer of experts evenly loaded (Fedus and others, Switch
  // Transformers, 2021). It is taken for each sequence, so no layout changes it. Reported losses leave it
  // out.
  double balance_loss = 0.01;
};

// Runs the model on a micro-batch and returns its loss. The engine may call it more than once for the same
// micro-batch, so it should have no side effects.
using LossFunction = std::function<Loss(const Batch&)>;

struct Evaluation {
  double loss = 0;
  int64_t count = 0;       // the number of the loss's terms: for a language model, tokens
  std::string non_finite;  // if the loss is not finite, names the first tensor that was not
};

// Thrown on all ranks when non-finite values keep training from continuing.
class Diverged : public Error {
 public:
  using Error::Error;
};

}  // namespace mantissa
