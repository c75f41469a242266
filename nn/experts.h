#pragma once

#include <deque>

#include "autograd/token_share.h"
#include "kernels/elementwise.h"
#include "nn/layers.h"

namespace mantissa {

struct ExpertsOptions {
  int64_t count, active;
  bool normalizes;  // whether a token's weights are divided by their sum
  int64_t width, units;
  kernels::Activation activation;
  LinearOptions in, out;
};

// A mixture of experts: an FP32 router gives each token its `active` likeliest experts, each of which is an
// MLP, and the result is their weighted sum. Each expert's layers take the precision's recipe, with scales of
// their own.
class Experts : public Module {
 public:
  struct Expert : Module {
    Expert(Experts* parent, int64_t index, const ExpertsOptions& options);
    Linear mlp_in, mlp_out;
  };

  Experts(Module* parent, std::string_view name, const ExpertsOptions& options);

  // `x` is [batch, tokens, width], or this rank's rows of that. Tensor- and expert-parallel ranks must all
  // call it.
  Var operator()(const Var& x);

  // The name of the layer with this router.
  static std::string name_of(const Parameter& router);
  // In training, each expert's rows are padded to a multiple of this. On a CPU that completes the last block
  // of a rotation, and on a GPU it also keeps the GEMMs' shapes few.
  static constexpr int64_t row_multiple_on(Device device) { return device == Device::cpu ? 16 : 128; }

  Linear router;
  std::deque<Expert> experts;

 private:
  Var with_balance_loss(const Var& probabilities, const Tensor& choices, const TokenShare& share) const;
  // Runs `count` experts from `first` on the tokens that chose them. `choices` counts from that first expert.
  Var run_here(const Var& tokens, const Tensor& choices, const Var& weights, int64_t first, int64_t count);
  Var run_across(const Communicator& ranks, const Var& tokens, const Tensor& choices, const Var& weights);

  ExpertsOptions options_;
};

}  // namespace mantissa
