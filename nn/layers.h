#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "autograd/layer_ops.h"
#include "nn/module.h"

namespace mantissa {

struct LinearOptions {
  bool bias = true;
  // The standard deviation of the starting weights; by default 1 / sqrt(inputs).
  std::optional<float> deviation{};
  Parameter::Coverage coverage = Parameter::Coverage::recipe;
  std::optional<Split> split{};  // without a split, each tensor-parallel rank holds the whole layer
};

class Adapter;

class Linear : public Module {
 public:
  Linear(Module* parent, std::string_view name, int64_t inputs, int64_t outputs,
         const LinearOptions& options = {});

  ~Linear() override;

  Var operator()(const Var& x);

  Parameter weight;  // [outputs, inputs]
  std::optional<Parameter> bias;
  std::unique_ptr<Adapter> adapter;  // optional
};

struct AdapterOptions {
  int64_t rank = 16;
  double scale = 2;
  bool per_section = false;  // one `Pair` for each fused section of the outputs, instead of one for all
};

// LoRA: a correction to a linear layer, scale × up(down(x)), which starts at zero.
class Adapter : public Module {
 public:
  struct Pair {
    Pair(Adapter* parent, const std::string& name, int64_t inputs, int64_t rank, int64_t outputs,
         const std::optional<Split>& split);
    Linear down, up;
  };

  Adapter(Linear& layer, const AdapterOptions& options);

  Var operator()(const Var& x);
  // Merges the correction into `weight`, the layer's whole FP32 weight. If the adapter is sharded, all ranks
  // must call this.
  void add_to(const Tensor& weight) const;

  const AdapterOptions options;
  std::deque<Pair> pairs;
};

struct EmbeddingOptions {
  float deviation = 0.02F;
  std::optional<int64_t> padding{};  // a row that gets no gradient from lookups
  bool is_vocabulary = false;        // whether `sequence_parallel` splits the rows
};

class Embedding : public Module {
 public:
  Embedding(Module* parent, std::string_view name, int64_t entries, int64_t width,
            const EmbeddingOptions& options = {});

  Var operator()(const Tensor& ids) { return embedding(ids, weight, padding_); }

  Parameter weight;  // [entries, width]

 private:
  std::optional<int64_t> padding_;
};

struct NormOptions {
  enum class Kind : uint8_t { layer, rms };

  Kind kind = Kind::layer;
  float epsilon = 1e-5F;
  bool zero_centered_gain = false;  // the weight starts at 0, and the norm multiplies by 1 + weight
};

// LayerNorm, which has a bias, or RMSNorm, which has none.
class Norm : public Module {
 public:
  Norm(Module* parent, std::string_view name, int64_t width, const NormOptions& options = {});

  Var operator()(const Var& x) { return after_adding(x, {}).normed; }
  Normed after_adding(const Var& x, const Var& branch) { return add_and_norm(x, branch, spec()); }
  NormSpec spec();

  Parameter weight;
  std::optional<Parameter> bias;

 private:
  NormOptions options_;
};

}  // namespace mantissa
