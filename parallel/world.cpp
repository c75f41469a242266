#include "parallel/world.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <cstring>
#include <thread>

#include "core/check.h"
#include "core/files.h"
#include "core/host_limits.h"
#include "core/note.h"
#include "kernels/cpu/team.h"
#include "kernels/threads.h"
#include "parallel/device_choice.h"
#include "parallel/launcher.h"
#include "parallel/mpi_communicator.h"

namespace mantissa {
namespace {

struct Binding {
  std::array<char, HOST_NAME_MAX + 1> host{};
  cpu_set_t cores{};
};

// The cores that each rank on this machine may use, this rank's first.
std::vector<cpu_set_t> cores_of_node(const Communicator& ranks) {
  Binding own;
  host_name().copy(own.host.data(), own.host.size() - 1);
  own.cores = cpu::allowed_cores();
  std::vector<cpu_set_t> node{own.cores};
  for (int rank = 0;
       const std::string& bytes : ranks.host_all_gather({reinterpret_cast<const char*>(&own), sizeof own})) {
    Binding other;
    std::memcpy(&other, bytes.data(), sizeof other);
    if (rank++ != ranks.rank() && other.host == own.host) node.push_back(other.cores);
  }
  return node;
}

// This rank's number of cores, with each core divided equally among the ranks that may use it.
double share_of_cores(const std::vector<cpu_set_t>& node) {
  double share = 0;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    const auto may_use = [core](const cpu_set_t& cores) { return CPU_ISSET(core, &cores) != 0; };
    if (may_use(node[0])) share += 1.0 / static_cast<double>(std::ranges::count_if(node, may_use));
  }
  return share;
}

std::shared_ptr<const Communicator> join_job() {
  fill_closed_standard_streams();
  return under_launcher() ? mpi_world() : lone_rank();
}

}  // namespace

int World::rank() const { return communicator_->rank(); }

int World::size() const { return communicator_->size(); }

Device World::choose_device(std::optional<Device> wanted) const {
  if (!device_) return mantissa::choose_device(*communicator_, wanted);
  require(wanted != Device::cuda || device_ == Device::cuda, "this share of the ranks works on the CPU");
  return wanted.value_or(*device_);
}

World::World(const World& whole, int parts, Device device) : idle_cores_(whole.idle_cores_), device_(device) {
  require(parts >= 1 && (whole.size() == 1 || whole.size() % parts == 0),
          "`jobs` must be 1 or more and divide the {} ranks, unlike {}", whole.size(), parts);
  if (parts == 1) {
    communicator_ = whole.communicator_;
  } else {
    communicator_ =
        whole.size() == 1 ? lone_rank() : whole.communicator_->split(whole.rank() / (whole.size() / parts));
  }
}

World::World() : communicator_(join_job()) {
  if (rank() > 0) silence_notes();
  const std::vector<cpu_set_t> node = cores_of_node(*communicator_);
  const double allowed = processor_quota().value_or(std::thread::hardware_concurrency());
  const double share = std::min(share_of_cores(node), std::ceil(allowed) / static_cast<double>(node.size()));
  cpu::suggest_thread_count(std::max(static_cast<int>(share + 1e-6), 1));

  cpu_set_t used = node[0];
  for (const cpu_set_t& cores : node) CPU_OR(&used, &used, &cores);
  // The parent process is the launcher, whose affinity mask shows the cores that the job was given.
  if (cpu_set_t given; under_launcher() && sched_getaffinity(getppid(), sizeof given, &given) == 0) {
    idle_cores_ = std::max(std::min(CPU_COUNT(&given), static_cast<int>(allowed)) - CPU_COUNT(&used), 0);
  }
}

}  // namespace mantissa
