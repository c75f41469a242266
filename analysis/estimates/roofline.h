#pragma once

// A GPU's data sheet. The roofline estimates below are the least time that it allows; real steps take longer.

#include <span>
#include <string_view>

#include "analysis/estimates/workload.h"

namespace mantissa::estimates {

struct GpuSheet {
  std::string_view name;
  int capability;
  double usable_gib;
  double fp32, tf32, bf16, fp8, fp4;  // dense TFLOP/s
  // Bandwidths in GB/s: of the GPU's memory, and one way to a GPU in the same node and in another node.
  double memory, link, network;
  double attention = 1;  // the share of a GEMM's rate that attention reaches

  // The rates that good kernels and collectives sustain, in place of the peaks.
  GpuSheet sustained() const;
  // The peak FLOP/s of a GEMM with these operand formats, on the route that Mantissa chooses for it.
  double peak_for(const GemmSpec& gemm) const;
};

constexpr int64_t kGpusPerNode = 8;

const GpuSheet& gpu_named(std::string_view name);

// The bytes that the busiest rank sends in a step, assuming ring collectives.
struct Traffic {
  double weights = 0;          // all-gathered within a shard group
  double gradients = 0;        // reduce-scattered within a shard group
  double gradient_copies = 0;  // all-reduced across replicas
  double activations = 0;      // all-reduced across tensor-parallel ranks
  double between_stages = 0;
  double for_heads = 0;    // in the context ranks' all-to-alls
  double for_experts = 0;  // in the expert ranks' all-to-alls

  double all_activations() const { return activations + between_stages + for_heads + for_experts; }
  double total() const { return weights + gradients + gradient_copies + all_activations(); }
};

Traffic traffic_of(const Workload& work, Device device);

// All times are in seconds.
struct StepTime {
  double compute = 0;  // each kernel at peak FLOP/s or at memory bandwidth, whichever is slower
  double wire = 0;
  double exposed = 0;  // the part of `wire` that cannot overlap with compute
  double bubble = 0;   // while a pipeline fills and drains

  double total() const { return compute + exposed + bubble; }
};

StepTime step_time(const Workload& work, const GpuSheet& gpu);

}  // namespace mantissa::estimates
