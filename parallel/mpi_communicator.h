#pragma once

#include <memory>

#include "core/communicator.h"

namespace mantissa {

// Whether `mpirun` or `srun` started this process. Only then is MPI started, which takes a third of a second.
bool under_launcher();

// "Open MPI v4.1.4". It does not start MPI.
std::string mpi_version();

// All ranks of the job, for tensors on the CPU, which it adds in rank order. A collective moves at most
// `round_elements` at a time, which bounds its workspace and keeps MPI's int counts from overflowing.
std::shared_ptr<const Communicator> mpi_world(int64_t round_elements = int64_t{1} << 20);

}  // namespace mantissa
