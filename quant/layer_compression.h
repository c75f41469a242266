#pragma once

#include "precision/packed_weight.h"
#include "quant/compensation.h"
#include "quant/compress.h"
#include "quant/smoothing.h"

namespace mantissa {

// Whether the method adjusts the weights not yet rounded, to cancel the error so far.
bool compensates(CompressMethod method);

// Takes one linear layer through pruning, smoothing and rounding, as far as the options ask for each.
class LayerCompression {
 public:
  // `statistics` is empty without calibration. A non-empty `defect` says why the calibration is unusable.
  LayerCompression(Linear& layer, const CompressOptions& options, LayerStatistics statistics,
                   std::string defect);

  // Smoothing also rescales the parameters of `source`, so they must not be packed yet. AWQ does not clip the
  // rows before `first_to_clip`.
  LayerReport run(const InputSource& source, int64_t first_to_clip);

 private:
  bool is_guided(std::string_view instead);
  std::optional<Compensation> compensation(std::vector<int32_t> order, std::string_view instead);
  void prune();
  void smooth(const InputSource& source, int64_t first_to_clip);
  PackedWeight::Piece piece_of(const LayerFormat& format, std::span<const int32_t> channels) const;
  void split_off_outliers();
  void round_with_compensation();
  std::optional<Compensation> output_compensation();
  void measure(const Tensor& stored);

  Linear& layer_;
  const CompressOptions& options_;
  const LayerFormat& format_;
  InputStatistics inputs_, gradients_;
  std::string defect_;
  Tensor exact_, weights_;  // the weights before and after pruning and clipping
  PackedWeight packed_;
  LayerReport report_;
};

}  // namespace mantissa
