#pragma once

#include <map>
#include <optional>

#include "autograd/quantized_linear.h"
#include "core/rounding_error.h"
#include "optim/optimizer.h"
#include "parallel/model_shards.h"

namespace mantissa {

struct OperandStats {
  double amax = 0;
  double scale = 0;       // the largest of its scales, or 1 in a format with none
  RoundingError error{};  // of a sample; it has no `elements` if the operand was not needed
};

// A layer is a module that has parameters of its own, such as "blocks.0.qkv" with its weight and bias.
struct LayerStats {
  std::string name;
  double grad_norm = 0;                 // before clipping
  std::optional<double> weight_norm{};  // before the update; absent if the layer is frozen
  std::optional<double> update_norm{};
  std::optional<double> activation_max{};
  std::optional<double> attention_logit_max{};  // of the attention that this layer feeds
  std::array<OperandStats, kOperandNames.size()> operands{};
};

// Collects one step's statistics by layer, and changes no bit of the step. On a GPU it waits for each
// measurement.
class Monitor final : public LinearObserver {
 public:
  // Each operand's rounding error is measured on about `sampled_elements` of it.
  Monitor(const Module& model, const ModelShards& shards, int64_t sampled_elements);

  bool allows_fusion() const override { return true; }
  void rounded(const Parameter& weight, int operand, const Tensor& source, const QuantizedTensor& matrix,
               bool transposed) override;
  void activation(const Parameter& weight, const Tensor& values) override;
  void attention(const Tensor& qkv, const kernels::AttentionSpec& spec) override;

  // Call it once the gradients are summed over the ranks. `unscale` turns them into means.
  void measure_gradients_and_weights(double unscale);
  // Runs `update`, and measures how far it moves the master weights. It holds a copy of them meanwhile.
  void measure_update(FunctionRef<void()> update);
  // Stands in for `measure_update` after the fact. The norms then lack a factor that all layers share.
  void measure_last_update(const Optimizer& optimizer);

  // Combines the ranks' statistics, in the model's order. All ranks must call it.
  std::vector<LayerStats> finish(Device device) const;

  // If set, it receives a copy on the host of each layer's first input, weight and gradient, as "LAYER.input"
  // and so on.
  std::map<std::string, Tensor>* operands = nullptr;

 private:
  LayerStats* layer_of(const Parameter& parameter);
  void expect_update_norms();
  // Calls `add` with the layer and the sum of squares of each part of a parameter that this rank counts.
  void sum_squares(FunctionRef<Tensor(size_t unit, const FlatUnit::Segment&)> values,
                   FunctionRef<void(LayerStats&, double)> add);

  const ModelShards& shards_;
  int64_t sampled_elements_;
  std::vector<LayerStats> layers_;  // holds this rank's squares in place of norms
  std::map<const Parameter*, size_t> index_of_;
  LayerStats* latest_ = nullptr;
};

}  // namespace mantissa
