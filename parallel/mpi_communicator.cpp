#include "parallel/mpi_communicator.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <thread>

#include "core/check.h"
#include "core/host_device.h"
#include "core/host_limits.h"
#include "core/non_copyable.h"
#include "kernels/elementwise.h"
#include "parallel/mpi_job.h"
#include "parallel/watchdog.h"

namespace mantissa {
namespace {

// A set of non-blocking MPI calls. `wait` polls them, because MPI's own waits have no timeout.
class Requests {
 public:
  Requests() { require(!abandoned, "MPI was given up after an earlier failure"); }

  MPI_Request* add() { return &requests_.emplace_back(MPI_REQUEST_NULL); }

  void wait() {
    using namespace std::chrono_literals;
    // If the wait throws, this flag stays set and bars further collectives, because MPI could then write to
    // buffers that have been freed.
    abandoned = true;
    for (const auto start = std::chrono::steady_clock::now(); !done();) {
      const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
      check_watchdog(waited.count(), "a collective");
      waited > 100ms ? std::this_thread::sleep_for(200us) : std::this_thread::yield();
    }
    abandoned = false;
  }

 private:
  bool done() {
    int all = 0;
    check_mpi(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &all, MPI_STATUSES_IGNORE),
              "a collective of MPI's");
    return all != 0;
  }

  static inline bool abandoned = false;
  std::vector<MPI_Request> requests_;
};

class MpiCommunicator final : public Communicator, NonCopyable {
 public:
  MpiCommunicator(MPI_Comm ranks, bool owned, int ranks_on_node, int64_t round_elements)
      : ranks_(ranks), owned_(owned), ranks_on_node_(ranks_on_node), round_elements_(round_elements) {
    check_mpi(MPI_Comm_rank(ranks_, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(ranks_, &size_), "MPI_Comm_size");
  }

  ~MpiCommunicator() override {
    if (owned_ && !mpi_has_ended()) MPI_Comm_free(&ranks_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int ranks_on_node() const override { return ranks_on_node_; }

  std::shared_ptr<const Communicator> split(int group) const override {
    barrier();  // a barrier first, because MPI_Comm_split has no timeout
    MPI_Comm part = MPI_COMM_NULL;
    check_mpi(MPI_Comm_split(ranks_, group, rank_, &part), "MPI_Comm_split");
    return std::make_shared<MpiCommunicator>(part, true, ranks_on_node_, round_elements_);
  }

  // MPI_Allreduce may add in any order, so this is a reduce-scatter in rank order and then an all-gather. It
  // moves no more bytes than a ring all-reduce.
  Pending all_reduce_sum(const Tensor& tensor) const override {
    in_rounds(tensor, [&](const Parts& parts) {
      add_own_part(parts);
      share_own_part(parts);
    });
    return {};
  }

  Pending reduce_scatter(const Tensor& tensor) const override {
    in_rounds(tensor, [&](const Parts& parts) { add_own_part(parts); });
    return {};
  }

  Pending all_gather(const Tensor& tensor) const override {
    in_rounds(tensor, [&](const Parts& parts) { share_own_part(parts); });
    return {};
  }

  Pending all_reduce_max(const Tensor& tensor) const override {
    for (int64_t first = 0; first < tensor.elements(); first += round_elements_) {
      raise_to_maxima(&tensor.ints()[first], std::min(round_elements_, tensor.elements() - first),
                      MPI_INT32_T);
    }
    return {};
  }

  int64_t host_max(int64_t number) const override {
    raise_to_maxima(&number, 1, MPI_INT64_T);
    return number;
  }

  std::vector<std::string> host_all_gather(const std::string& text) const override {
    std::vector<int64_t> lengths(size_, std::ssize(text));
    gather_bytes(lengths.data(), sizeof(int64_t));
    const int64_t longest = std::ranges::max(lengths);
    require(longest <= INT_MAX / size_, "a message of {} bytes is too long to gather", longest);
    std::string all(longest * size_, '\0');
    text.copy(all.data() + longest * rank_, text.size());
    gather_bytes(all.data(), longest);
    std::vector<std::string> texts(size_);
    for (int rank = 0; rank < size_; ++rank) texts[rank] = all.substr(longest * rank, lengths[rank]);
    return texts;
  }

 private:
  using Parts = std::vector<Tensor>;  // a piece of each rank's slice

  // The sends are synchronous, as NCCL's are, so MPI's buffers cannot hide an order that would deadlock
  // there.
  void post(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) const override {
    constexpr int kTag = 1;
    Requests requests;
    const auto in_pieces = [&](const std::vector<Transfer>& transfers, const auto& call, const char* name) {
      constexpr int64_t kMostBytes = int64_t{1} << 30;  // MPI's counts are ints
      for (const auto& [peer, tensor] : transfers) {
        require(tensor.device() == Device::cpu, "MPI's messages take tensors on the CPU");
        for (int64_t first = 0; first < tensor.bytes(); first += kMostBytes) {
          const auto bytes = static_cast<int>(std::min(kMostBytes, tensor.bytes() - first));
          check_mpi(call(tensor.data() + first, bytes, MPI_BYTE, peer, kTag, ranks_, requests.add()), name);
        }
      }
    };
    in_pieces(receives, MPI_Irecv, "MPI_Irecv");
    in_pieces(sends, MPI_Issend, "MPI_Issend");
    requests.wait();
  }

  template <class Round>
  void in_rounds(const Tensor& tensor, const Round& round) const {
    require(tensor.device() == Device::cpu, "MPI's collectives take tensors on the CPU");
    if (size_ == 1) return;
    const Tensor values = tensor.flat();
    const int64_t slice = ceil_div(values.elements(), size_);
    const int64_t piece = ceil_div(round_elements_, size_);
    Parts parts(size_);
    for (int64_t done = 0; done < slice; done += piece) {
      for (int rank = 0; rank < size_; ++rank) {
        const int64_t first = std::min(rank * slice + done, values.elements());
        parts[rank] = values.slice(first, std::min({piece, slice - done, values.elements() - first}));
      }
      round(parts);
    }
  }

  template <class Outgoing, class Incoming>
  void with_each_other_rank(const Outgoing& to, const Incoming& from) const {
    Requests requests;
    for (int distance = 1; distance < size_; ++distance) {
      const int source = (rank_ + size_ - distance) % size_;
      const int target = (rank_ + distance) % size_;
      const Tensor in = from(source);
      const Tensor out = to(target);
      check_mpi(
          MPI_Irecv(in.data(), static_cast<int>(in.bytes()), MPI_BYTE, source, 0, ranks_, requests.add()),
          "MPI_Irecv");
      check_mpi(
          MPI_Isend(out.data(), static_cast<int>(out.bytes()), MPI_BYTE, target, 0, ranks_, requests.add()),
          "MPI_Isend");
    }
    requests.wait();
  }

  void add_own_part(const Parts& parts) const {
    const Tensor& own = parts[rank_];
    const Tensor received = Tensor::empty({size_ - 1, own.elements()}, own.dtype());
    const auto term = [&](int rank) {
      return rank == rank_ ? own : received.slice(rank - (rank > rank_ ? 1 : 0), 1);
    };
    with_each_other_rank([&](int rank) { return parts[rank]; }, term);
    const Tensor so_far = size_ > 2 ? Tensor::empty(own.shape()) : Tensor();
    for (int rank = 1; rank < size_; ++rank) {
      kernels::binary(kernels::Binary::add, rank == 1 ? term(0) : so_far, term(rank),
                      rank + 1 == size_ ? own : so_far);
    }
  }

  void share_own_part(const Parts& parts) const {
    with_each_other_rank([&](int /*rank*/) { return parts[rank_]; }, [&](int rank) { return parts[rank]; });
  }

  void raise_to_maxima(void* values, int64_t count, MPI_Datatype type) const {
    Requests requests;
    check_mpi(
        MPI_Iallreduce(MPI_IN_PLACE, values, static_cast<int>(count), type, MPI_MAX, ranks_, requests.add()),
        "MPI_Iallreduce");
    requests.wait();
  }

  void gather_bytes(void* all, int64_t bytes_each) const {
    Requests requests;
    check_mpi(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, all, static_cast<int>(bytes_each), MPI_BYTE, ranks_,
                             requests.add()),
              "MPI_Iallgather");
    requests.wait();
  }

  MPI_Comm ranks_;
  bool owned_;
  int ranks_on_node_;
  int64_t round_elements_;
  int rank_ = 0;
  int size_ = 1;
};

struct Job {
  Job() {
    MPI_Comm node = MPI_COMM_NULL;
    check_mpi(MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node),
              "MPI_Comm_split_type");
    check_mpi(MPI_Comm_size(node, &ranks_on_node), "MPI_Comm_size");
    check_mpi(MPI_Comm_free(&node), "MPI_Comm_free");
    start_watchdog(MpiCommunicator(world, false, ranks_on_node, 1).host_all_gather(host_name()));
  }

  MPI_Comm world = copy_of_mpi_world();
  int ranks_on_node = 1;
};

}  // namespace

std::shared_ptr<const Communicator> mpi_world(int64_t round_elements) {
  static const Job kJob;
  return std::make_shared<MpiCommunicator>(kJob.world, false, kJob.ranks_on_node, round_elements);
}

}  // namespace mantissa
