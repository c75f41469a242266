#pragma once

#include <vector>

#include "core/progress.h"
#include "data/batch.h"
#include "models/language_model.h"
#include "quant/input_statistics.h"

namespace mantissa {

// Finishes the sums for `layer`. Throws if they are not finite.
InputStatistics finite_statistics(InputSums& sums, const Linear& layer);

// Runs calibration text through a transformer one block at a time, in FP32. It holds the residual stream for
// all of the text, and keeps nothing from earlier blocks.
class Calibration {
 public:
  // Initialises the model's embeddings, and embeds the batches.
  Calibration(LanguageModel& model, const Batches& batches, Device device);

  // Returns the input statistics of each of `block.projections()`. `block` must be the next one, and
  // initialised. Throws if they are not finite.
  std::vector<InputStatistics> measure(DecoderLayer& block, bool with_gram, const Progress& progress) const;
  // Advances the residual stream through `block`, ready for the block after it.
  void pass_through(DecoderLayer& block);

  // The residual stream of one of the batches, before the next block.
  const Tensor& stream(int64_t batch) const { return parts_[batch].stream; }
  const Tensor& cos_sin(int64_t batch) const { return parts_[batch].cos_sin; }

  // Why this text is useless for calibration, or empty if it is usable.
  const std::string& defect() const { return defect_; }

 private:
  struct Part {
    Tensor stream, cos_sin;
  };

  std::vector<Part> parts_;
  std::string defect_;
};

}  // namespace mantissa
