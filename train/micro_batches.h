#pragma once

#include <vector>

#include "autograd/forward_context.h"
#include "data/batch.h"
#include "parallel/mesh.h"

namespace mantissa {

// Throws unless all of the batch's tensors have the same samples, and there is at least one.
void check_batch(const Batch& batch);
// The most terms that the batch's loss is expected to have: its targets, or else its samples.
int64_t terms_in(const Batch& batch);

// A batch of which this rank may have read only the samples that it needs.
struct HeldBatch {
  HeldBatch(const Batch& whole) : HeldBatch(whole, 0, -1) {}
  HeldBatch(Batch rows, int64_t first, int64_t samples);

  // The samples that this rank needs of a batch of that many. There is at least one.
  static TokenShare::Range needed_of(int64_t samples, const Mesh& mesh);
  int64_t terms() const { return terms_in(rows) / rows.samples() * samples; }

  Batch rows;
  int64_t first;    // the first row's place in the whole batch
  int64_t samples;  // of the whole batch
};

// This rank's share of a batch, on the device, in micro-batches of nearly equal size. The share may be empty.
class MicroBatches {
 public:
  // `most_samples` is the limit for one micro-batch, or 0 for the layout's default.
  MicroBatches(const HeldBatch& batch, const Mesh& mesh, int64_t most_samples, Device device);

  int64_t count() const { return count_; }
  // Ranks in lockstep all run the same number of micro-batches. If a rank has too few samples for that, the
  // rest are fillers: they repeat a sample, and count for nothing.
  bool is_filler(int64_t index) const { return start_of(index) == start_of(index + 1); }
  Batch at(int64_t index) const { return rows_.slice(range_of(index).first, range_of(index).count); }
  // `context` with the micro-batch's place in the whole batch.
  ForwardContext placed(ForwardContext context, int64_t index) const;

 private:
  int64_t start_of(int64_t index) const { return samples_ * index / count_; }
  TokenShare::Range range_of(int64_t index) const;

  int64_t first_sample_, samples_, count_;
  Batch rows_;
};

}  // namespace mantissa
