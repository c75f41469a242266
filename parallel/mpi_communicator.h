#pragma once

#include <memory>

#include "core/communicator.h"

namespace mantissa {

// Whether `mpirun` or `srun` started this process. Only then is MPI started, which takes a third of a second.
bool under_launcher();

// For a rank that has failed and said why. `mpirun` ends a job when one rank exits, but a scheduler's
// launcher must be told.
void stop_other_ranks(int exit_status);

// "Open MPI v4.1.4". It does not start MPI.
std::string mpi_version();

// A collective moves about this many elements at a time, which keeps its workspace in the cache and MPI's int
// counts from overflowing.
constexpr int64_t kMpiRoundElements = int64_t{1} << 18;

// All ranks of the job, for tensors on the CPU, which it adds in rank order and in FP32. Collectives end
// before they return, since they need the processor that computes.
std::shared_ptr<const Communicator> mpi_world(int64_t round_elements = kMpiRoundElements);

}  // namespace mantissa
