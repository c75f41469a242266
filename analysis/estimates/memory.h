#pragma once

#include "analysis/estimates/workload.h"
#include "core/device.h"

namespace mantissa::estimates {

// The bytes that the fullest rank holds at its peak.
struct Memory {
  double weights = 0;  // the copies that GEMMs read: rounded, quantised and gathered
  double masters = 0;
  double moments = 0;
  double gradients = 0;
  double activations = 0;  // including the batch and the logits
  double workspace = 0;    // scratch space for GEMMs, attention, collectives and saving the model

  double total() const { return weights + masters + moments + gradients + activations + workspace; }
};

// `threads` matters only on the CPU, and `capability` only on a GPU: attention needs less memory on sm_10x.
Memory training_memory(const Workload& work, Device device, int threads, int capability = 90);
double evaluation_bytes(const Workload& work, Device device);

}  // namespace mantissa::estimates
