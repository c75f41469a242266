#include "parallel/mpi_communicator.h"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "core/check.h"
#include "core/pinned.h"
#include "kernels/elementwise.h"

namespace mantissa {
namespace {

void check(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  fail("{} failed: {}", call, std::string_view(reason.data(), length));
}

// MPI_Finalize waits for every rank, so a rank that has failed must not call it.
void finalize_after_success(int exit_status, void* /*unused*/) {
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (exit_status == 0 && finalized == 0) MPI_Finalize();
}

// Our own copy of the world, so that a user's MPI calls and error handler are left alone.
MPI_Comm start_mpi() {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    int provided = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided), "MPI_Init_thread");
    require(provided >= MPI_THREAD_FUNNELED, "this MPI does not allow a process to have threads");
    on_exit(finalize_after_success, nullptr);
  }
  MPI_Comm world = MPI_COMM_NULL;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &world), "MPI_Comm_dup");
  MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
  return world;
}

class MpiCommunicator final : public Communicator, Pinned {
 public:
  MpiCommunicator(MPI_Comm ranks, int64_t round_elements) : ranks_(ranks), round_elements_(round_elements) {
    check(MPI_Comm_rank(ranks_, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_size(ranks_, &size_), "MPI_Comm_size");
    MPI_Comm node = MPI_COMM_NULL;
    check(MPI_Comm_split_type(ranks_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node), "MPI_Comm_split_type");
    check(MPI_Comm_size(node, &ranks_on_node_), "MPI_Comm_size");
    check(MPI_Comm_free(&node), "MPI_Comm_free");
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int ranks_on_node() const override { return ranks_on_node_; }

  void sum(const Tensor& tensor) const override {
    if (size_ > 1) in_rounds(tensor, [&](const Tensor& part) { sum_in_rank_order(part); });
  }

  void maximum(const Tensor& tensor) const override {
    in_rounds(tensor, [&](const Tensor& part) {
      check(MPI_Allreduce(MPI_IN_PLACE, part.ints().data(), static_cast<int>(part.elements()), MPI_INT32_T,
                          MPI_MAX, ranks_),
            "MPI_Allreduce");
    });
  }

  std::vector<std::string> gather(const std::string& text) const override {
    const int64_t own_length = std::ssize(text);
    std::vector<int64_t> lengths(size_);
    check(MPI_Allgather(&own_length, 1, MPI_INT64_T, lengths.data(), 1, MPI_INT64_T, ranks_),
          "MPI_Allgather");
    const int64_t longest = std::ranges::max(lengths);
    require(longest <= INT_MAX / size_, "a message of {} bytes is too long to gather", longest);
    std::string all(longest * size_, '\0');
    text.copy(all.data() + longest * rank_, text.size());
    check(MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all.data(), static_cast<int>(longest), MPI_BYTE,
                        ranks_),
          "MPI_Allgather");
    std::vector<std::string> texts(size_);
    for (int rank = 0; rank < size_; ++rank) texts[rank] = all.substr(longest * rank, lengths[rank]);
    return texts;
  }

 private:
  template <class Collective>
  void in_rounds(const Tensor& tensor, const Collective& collective) const {
    for (int64_t first = 0; first < tensor.elements(); first += round_elements_) {
      collective(tensor.flat().slice(first, std::min(round_elements_, tensor.elements() - first)));
    }
  }

  // MPI_Allreduce may add in any order. Here each rank collects one slice from all, adds it up and shares the
  // result, which moves no more bytes than a ring does.
  void sum_in_rank_order(const Tensor& values) const {
    std::vector<int> starts(size_);
    std::vector<int> counts(size_);
    for (int rank = 0; rank < size_; ++rank) {
      starts[rank] = static_cast<int>(values.elements() * rank / size_);
      counts[rank] = static_cast<int>(values.elements() * (rank + 1) / size_) - starts[rank];
    }
    const int mine = counts[rank_];
    const Tensor terms = Tensor::empty({size_, mine});
    const std::vector<int> term_counts(size_, mine);
    std::vector<int> term_starts(size_);
    for (int rank = 0; rank < size_; ++rank) term_starts[rank] = rank * mine;
    check(MPI_Alltoallv(values.floats().data(), counts.data(), starts.data(), MPI_FLOAT, terms.data(),
                        term_counts.data(), term_starts.data(), MPI_FLOAT, ranks_),
          "MPI_Alltoallv");
    const Tensor total = values.slice(starts[rank_], mine);
    for (int rank = 1; rank < size_; ++rank) {
      kernels::binary(kernels::Binary::add, rank == 1 ? terms.slice(0, 1) : total, terms.slice(rank, 1),
                      total);
    }
    check(MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, values.data(), counts.data(), starts.data(),
                         MPI_FLOAT, ranks_),
          "MPI_Allgatherv");
  }

  MPI_Comm ranks_;
  int64_t round_elements_;
  int rank_ = 0;
  int size_ = 1;
  int ranks_on_node_ = 1;
};

}  // namespace

bool under_launcher() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  return {text.data(), std::strcspn(text.data(), ",\n")};
}

std::shared_ptr<const Communicator> mpi_world(int64_t round_elements) {
  static MPI_Comm world = start_mpi();
  return std::make_shared<MpiCommunicator>(world, round_elements);
}

}  // namespace mantissa
