#pragma once

// A dataset's batches, for training and for measuring.

#include <variant>

#include "data/dataset.h"
#include "data/packing.h"
#include "data/windows.h"

namespace mantissa {

// Sample n of a run depends only on the seed and n. The sources take turns in proportion to their weights,
// and each goes through epochs of its own.
class TrainingSamples {
 public:
  TrainingSamples(const Dataset& data, const WindowOptions& options);

  Batch from_sample(int64_t sample) const { return from_sample(sample, options_.batch); }
  Batch from_sample(int64_t sample, int64_t count) const;
  // How many samples all sources hold together.
  int64_t per_epoch() const;

  struct Origin {
    const Corpus& corpus;
    std::vector<int64_t> starts;  // of the window, or of each record
  };
  Origin origin_of(int64_t sample) const;

  std::vector<const Packing*> packings() const;

 private:
  struct Stream {
    Corpus corpus;
    std::variant<TrainingWindows, Packing> rows;
    int64_t count;
    uint64_t seed;
    uint64_t share = 0;  // of the samples that the earlier sources leave, in units of 2^-32
  };

  // The source that gives this sample, and the sample's number among that source's.
  std::pair<const Stream&, int64_t> place_of(int64_t sample) const;

  WindowOptions options_;
  std::vector<Stream> streams_;
  bool has_packed_;
};

struct MeasuredBatches {
  Batches batches;
  std::vector<std::string> notes;
};

// Goes through each source once, from its start. The sources share `max_tokens` as they would the samples.
MeasuredBatches batches_in_order(const Dataset& data, int64_t batch, const PackingOptions& options);

}  // namespace mantissa
