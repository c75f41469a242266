#include "parallel/cuda/nccl_session.h"

#include <chrono>
#include <cstring>
#include <exception>
#include <future>
#include <thread>
#include <utility>

#include "core/check.h"
#include "parallel/watchdog.h"

namespace mantissa::cuda {
namespace {

class InFlight : NonCopyable {
 public:
  InFlight(std::vector<Tensor> tensors, cudaStream_t running, cudaStream_t compute)
      : tensors_(std::move(tensors)), done_(running), compute_(compute) {}
  ~InFlight() {
    try {
      done_.hold_back(compute_);
    } catch (const Error&) {
      return;  // the GPU has failed, and the next wait will report it
    }
  }

 private:
  std::vector<Tensor>
      tensors_;  // kept alive, or the compute stream could reuse their memory during the collective
  Event done_;
  cudaStream_t compute_;
};

}  // namespace

NcclSession::NcclSession() : exceptions_at_start_(std::uncaught_exceptions()) {
  // The NCCL stream has the highest priority, so that a collective need not wait for a whole GEMM to finish.
  int lowest = 0;
  int highest = 0;
  cuda::check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  cuda::check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
              "cudaStreamCreateWithPriority");
}

NcclSession::~NcclSession() { cudaStreamDestroy(stream_); }

ncclComm_t NcclSession::open(const Communicator& hosts) {
  ncclUniqueId id{};
  if (hosts.rank() == 0) check(nccl.ncclGetUniqueId(&id), "ncclGetUniqueId");
  std::memcpy(id.internal, hosts.host_all_gather({id.internal, sizeof id.internal})[0].data(),
              sizeof id.internal);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;  // a blocking NCCL call could not be timed out
  ncclComm_t ranks = nullptr;
  const ncclResult_t status = nccl.ncclCommInitRankConfig(&ranks, hosts.size(), id, hosts.rank(), &config);
  if (ranks != nullptr) open_.insert(ranks);
  complete(status, "ncclCommInitRankConfig");
  return ranks;
}

void NcclSession::close(ncclComm_t ranks) noexcept {
  if (!open_.contains(ranks)) return;
  if (std::uncaught_exceptions() != exceptions_at_start_) return abandon();
  try {
    Event(stream_).wait();
    complete(nccl.ncclCommFinalize(ranks), "ncclCommFinalize");
    open_.erase(ranks);
    nccl.ncclCommDestroy(ranks);
  } catch (const Error&) {
    // The error can be dropped: each result that was read was waited for, which reported any failure.
    abandon();
  }
}

Pending NcclSession::begin(ncclComm_t ranks, std::vector<Tensor> tensors, const char* name,
                           FunctionRef<ncclResult_t(cudaStream_t)> collective) {
  require(open_.contains(ranks), "NCCL was stopped after an earlier failure");
  for (const Tensor& tensor : tensors)
    require(tensor.device() == Device::cuda, "NCCL's collectives take tensors on the GPU");
  cudaStream_t compute = compute_stream();
  meeting_.record(compute);
  meeting_.hold_back(stream_);
  complete(collective(stream_), name);
  return Pending(std::make_shared<InFlight>(std::move(tensors), stream_, compute));
}

// Aborts every communicator, each on its own thread and with a deadline. An abort can block on another
// communicator's kernel, or for ever, and the error message must still be printed.
void NcclSession::abandon() {
  std::vector<std::future<ncclResult_t>> aborts;
  for (ncclComm_t ranks : std::exchange(open_, {})) {
    std::packaged_task<ncclResult_t(ncclComm_t)> abort(nccl.ncclCommAbort);
    aborts.push_back(abort.get_future());
    std::thread(std::move(abort), ranks).detach();
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(3);
  for (const auto& abort : aborts) abort.wait_until(deadline);
}

void NcclSession::check(ncclResult_t status, const char* during) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  const std::string detail = nccl.ncclGetLastError(nullptr);
  abandon();
  fail("NCCL failed in {}: {}. {}", during, nccl.ncclGetErrorString(status),
       detail.empty() ? "NCCL_DEBUG=WARN says more" : detail);
}

bool NcclSession::look(const char* during, double seconds_waited) {
  bool in_progress = false;
  for (ncclComm_t ranks : open_) {
    ncclResult_t state = ncclSuccess;
    check(nccl.ncclCommGetAsyncError(ranks, &state), during);
    check(state, during);
    in_progress |= state == ncclInProgress;
  }
  try {
    check_watchdog(seconds_waited, during);
  } catch (const Error&) {
    abandon();
    throw;
  }
  return in_progress;
}

// Polls until a non-blocking NCCL call completes, because only then is its work queued on the stream.
void NcclSession::complete(ncclResult_t status, const char* call) {
  check(status, call);
  if (status != ncclInProgress) return;
  const auto start = std::chrono::steady_clock::now();
  while (look(call, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()))
    std::this_thread::yield();
}

}  // namespace mantissa::cuda
