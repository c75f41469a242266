#pragma once

#include <memory>
#include <optional>

#include "core/device.h"
#include "core/non_copyable.h"

namespace mantissa {

class Communicator;

// The processes of a job: all those that `mpirun` started, or this one alone. Constructing it also gives this
// rank its share of the machine's threads, unless `set_thread_count` or OMP_NUM_THREADS has set a number.
//
// MPI is finalised when the process exits with status 0. After any other exit `mpirun` stops the other ranks,
// so a rank that fails need only print the reason and exit.
class World : NonCopyable {
 public:
  World();
  // One of `parts` equal, consecutive shares of the ranks, which works on `device` as a job of its own. All
  // ranks must construct theirs together, after they have chosen that device. A single rank's share is
  // itself.
  World(const World& whole, int parts, Device device);

  int rank() const;
  int size() const;
  bool is_first() const { return rank() == 0; }

  const Communicator& communicator() const { return *communicator_; }
  operator const Communicator&() const { return *communicator_; }
  // Returns `wanted`, or by default a GPU if the ranks have them and otherwise the CPU. Each rank takes its
  // own GPU. All ranks must call it, as `Engine` does. If any rank cannot have its device, all ranks throw.
  Device choose_device(std::optional<Device> wanted = {}) const;

  // How many of this machine's cores no rank may run on, as when `mpirun` binds each rank to a single core.
  int idle_cores() const { return idle_cores_; }

 private:
  friend class Mesh;

  std::shared_ptr<const Communicator> communicator_;
  int idle_cores_ = 0;
  std::optional<Device> device_;  // of a share, whose ranks would otherwise count their GPUs from 0 again
};

// Sets how long a rank waits for other ranks or, under a launcher, for its GPU. The default is 600 s. After
// that the rank throws an error that names the stalled ranks.
void set_timeout(double seconds);

}  // namespace mantissa
