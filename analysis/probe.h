#pragma once

#include "train/engine.h"

namespace mantissa::analysis {

// The sums that give the cosine similarity between a rounded tensor and the exact one.
struct Agreement {
  double exact = 0, rounded = 0, difference = 0;  // sums of squares

  double cosine() const;
};

using ByGemm = std::array<Agreement, kGemmNames.size()>;

struct LayerProbe {
  std::string name;
  // Compares this layer's weight gradient with FP32's, when every layer is rounded.
  Agreement gradient{};
  // Compares each GEMM's result with FP32's, starting from exact operands, which isolates this layer's error.
  ByGemm products{};
  // How much the loss rises if only this layer's forward GEMM is rounded. It is a second-order estimate from
  // the empirical Fisher information.
  double loss_shift = 0;
};

// How many of a layer's choices of an expert for a token are not among FP32's for that token.
struct RoutingProbe {
  std::string name;
  double flipped = 0, choices = 0;
};

struct Probe {
  std::string precision;
  double exact_loss = 0, loss = 0;
  Agreement gradient{};
  // Compares the whole gradient with FP32's, when only one of the three GEMMs is rounded in every layer.
  ByGemm by_gemm{};
  std::vector<LayerProbe> layers{};
  std::vector<RoutingProbe> routing{};  // for each layer of experts, when every layer is rounded

  // The layers to keep in higher precision, worst first: the fewest that cause half of the summed loss shift,
  // but at most a quarter of all layers. Empty if the shift is negligible.
  std::vector<const LayerProbe*> layers_to_keep() const;
  double summed_loss_shift() const;
};

// Compares each precision's loss and gradients with FP32's, at the model's current weights. Frozen layers are
// left out. The batches are divided among the ranks, and every rank gets the results.
std::vector<Probe> probe(const World& world, Module& model, Device device,
                         const std::vector<Precision>& precisions, const Batches& batches,
                         const LossFunction& loss);

}  // namespace mantissa::analysis
