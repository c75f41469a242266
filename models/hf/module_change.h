#pragma once

#include "models/hf/weight_files.h"

namespace mantissa {

// What an adapter does to one stored tensor of its base model, in the order of these members.
struct ModuleChange {
  struct Pair {
    StoredTensor down, up;  // [rank, inputs] and [outputs, rank], where an embedding's inputs are its rows
    double scale;
  };

  bool is_empty() const { return !whole && tokens.empty() && !pair && !added_bias; }

  // Changes `values`, which is FP32 on the CPU, and [outputs, inputs] for a linear layer.
  void apply(const WeightFiles& files, const Tensor& values) const;

  bool is_transposed = false;  // whether `whole` is stored as [inputs, outputs]
  bool is_embedding = false;
  std::optional<StoredTensor> whole{};
  std::vector<int64_t> tokens{};  // the rows that `token_rows` replaces
  StoredTensor token_rows{};
  std::optional<Pair> pair{};
  std::optional<StoredTensor> magnitudes{};  // DoRA's length for each output (Liu and others, 2024)
  std::optional<StoredTensor> added_bias{};  // times `bias_scale`
  double bias_scale = 1;
};

}  // namespace mantissa
