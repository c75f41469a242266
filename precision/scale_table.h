#pragma once

#include <string>
#include <vector>

#include "kernels/quantize.h"
#include "precision/precision.h"

namespace mantissa {

// The state that a model's quantisers share: the flag for non-finite inputs, and the delayed scales. Scales
// stay fixed for a whole step. Quantisers read them and record each tensor's amax; only `commit` changes
// them.
class ScaleTable {
 public:
  struct Entry {
    std::string name;
    QuantSpec format;
    bool is_gradient;
  };

  ScaleTable() : ScaleTable({}, Device::cpu) {}
  ScaleTable(const std::vector<Entry>& entries, Device device, const DelayedScaling& scaling = {});

  // The non-finite flag, then the bits of each entry's observed amax. One max all-reduce of this tensor
  // synchronises the ranks.
  const Tensor& signals() const { return signals_; }
  Tensor non_finite() const { return signals_.slice(0, 1); }
  // Reads that flag on the host, which waits for a GPU.
  bool has_met_non_finite() const { return non_finite().to(Device::cpu).ints()[0] != 0; }
  Tensor observed(int64_t entry) const { return scales_.observed.slice(entry, 1); }
  // Undefined until the first `commit`, so that a quantiser uses the tensor's current amax instead.
  Tensor multiplier(int64_t entry) const;

  // Moves the observed amax values into the history, and recomputes the scales. `loss_scales` holds the loss
  // scale under which they were observed, then that of the next step. If the word `held` is not
  // zero, only the count of commits changes.
  void commit(const Tensor& loss_scales, const Tensor& held = {});
  // Returns to the state before the first commit.
  void reset();

  // The state that a checkpoint saves and restores.
  const std::vector<std::string>& names() const { return names_; }
  const Tensor& history() const { return scales_.history; }
  const Tensor& multipliers() const { return scales_.multipliers; }
  int64_t commits() const { return commits_; }
  void set_commits(int64_t commits) { commits_ = commits; }

 private:
  std::vector<std::string> names_;
  Tensor signals_;
  kernels::DelayedScales scales_;
  int64_t commits_ = 0;
};

}  // namespace mantissa
