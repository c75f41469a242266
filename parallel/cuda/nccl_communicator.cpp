#include "parallel/nccl_communicator.h"

#include <nccl.h>

#include <chrono>
#include <cstring>
#include <exception>
#include <thread>
#include <utility>

#include "core/check.h"
#include "core/cuda/library.h"
#include "core/cuda/stream.h"

namespace mantissa {
namespace {

struct Functions {
  const cuda::Library& library = cuda::Library::nccl();
  MANTISSA_IMPORT(library, ncclAllReduce);
  MANTISSA_IMPORT(library, ncclCommAbort);
  MANTISSA_IMPORT(library, ncclCommDestroy);
  MANTISSA_IMPORT(library, ncclCommFinalize);
  MANTISSA_IMPORT(library, ncclCommGetAsyncError);
  MANTISSA_IMPORT(library, ncclCommInitRankConfig);
  MANTISSA_IMPORT(library, ncclGetErrorString);
  MANTISSA_IMPORT(library, ncclGetLastError);
  MANTISSA_IMPORT(library, ncclGetUniqueId);
};

// It outranks the compute stream, so that a collective need not wait for a whole GEMM to leave the GPU.
class UrgentStream : Pinned {
 public:
  UrgentStream() {
    int lowest = 0;
    int highest = 0;
    cuda::check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    cuda::check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
                "cudaStreamCreateWithPriority");
  }
  ~UrgentStream() { cudaStreamDestroy(stream_); }

  operator cudaStream_t() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

class NcclCommunicator final : public Communicator, Pinned {
 public:
  NcclCommunicator(const Communicator& host, double timeout_seconds)
      : host_(host), timeout_seconds_(timeout_seconds) {
    ncclUniqueId id{};
    if (rank() == 0) check(nccl_.ncclGetUniqueId(&id), "ncclGetUniqueId");
    std::memcpy(id.internal, host.gather({id.internal, sizeof id.internal})[0].data(), sizeof id.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // or no call could be given up
    complete(nccl_.ncclCommInitRankConfig(&ranks_, size(), id, rank(), &config), "ncclCommInitRankConfig");
  }

  // After a failure the other ranks may never come, so only a clean end waits for them.
  ~NcclCommunicator() override {
    try {
      if (ranks_ != nullptr && std::uncaught_exceptions() == exceptions_at_start_) close();
    } catch (const Error&) {
      abandon();  // every result that was read has been waited for, with its errors
    }
    abandon();
  }

  int rank() const override { return host_.rank(); }
  int size() const override { return host_.size(); }
  int ranks_on_node() const override { return host_.ranks_on_node(); }
  std::vector<std::string> gather(const std::string& text) const override { return host_.gather(text); }

  void sum(const Tensor& tensor) const override {
    begin_sum(tensor);
    finish_sums();
  }

  void maximum(const Tensor& tensor) const override {
    begin(tensor, DType::int32, ncclInt32, ncclMax);
    finish_sums();
  }

  void begin_sum(const Tensor& tensor) const override { begin(tensor, DType::fp32, ncclFloat32, ncclSum); }

  void finish_sums() const override {
    if (in_flight_.empty()) return;
    meeting_.record(stream_);
    meeting_.hold_back(cuda::compute_stream());
    in_flight_.clear();
  }

 private:
  void begin(const Tensor& tensor, DType dtype, ncclDataType_t type, ncclRedOp_t op) const {
    require(ranks_ != nullptr, "NCCL was stopped after an earlier failure");
    require(tensor.device() == Device::cuda && tensor.dtype() == dtype,
            "this collective needs {} on cuda, not {} on {}", dtype, tensor.dtype(), tensor.device());
    meeting_.record(cuda::compute_stream());
    meeting_.hold_back(stream_);
    in_flight_.push_back(tensor);
    complete(nccl_.ncclAllReduce(tensor.data(), tensor.data(), tensor.elements(), type, op, ranks_, stream_),
             "ncclAllReduce");
  }

  void close() {
    finish_sums();
    cuda::Event(stream_).wait();
    complete(nccl_.ncclCommFinalize(ranks_), "ncclCommFinalize");
    nccl_.ncclCommDestroy(std::exchange(ranks_, nullptr));
  }

  void abandon() const {
    if (ranks_ != nullptr) nccl_.ncclCommAbort(std::exchange(ranks_, nullptr));
  }

  void check(ncclResult_t status, const char* during) const {
    if (status == ncclSuccess || status == ncclInProgress) return;
    const std::string detail = nccl_.ncclGetLastError(nullptr);
    abandon();
    fail("NCCL failed in {}: {}. {}", during, nccl_.ncclGetErrorString(status),
         detail.empty() ? "NCCL_DEBUG=WARN says more" : detail);
  }

  // Throws if NCCL has failed or the time is up.
  ncclResult_t look(const char* during, double seconds_waited) const {
    ncclResult_t state = ncclSuccess;
    if (ranks_ == nullptr) return state;
    check(nccl_.ncclCommGetAsyncError(ranks_, &state), during);
    check(state, during);
    if (seconds_waited <= timeout_seconds_) return state;
    abandon();
    fail("timed out after {} s in {}: another rank has stalled or died, or --timeout is too short",
         timeout_seconds_, during);
  }

  // A call that is still in progress has not yet put its work on the stream.
  void complete(ncclResult_t status, const char* call) const {
    check(status, call);
    for (const auto start = std::chrono::steady_clock::now(); status == ncclInProgress;
         std::this_thread::yield()) {
      status = look(call, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }

  const Communicator& host_;
  double timeout_seconds_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  Functions nccl_;
  mutable cuda::Event meeting_;  // a wait takes the place that it has then, so one serves for all
  UrgentStream stream_;
  mutable ncclComm_t ranks_ = nullptr;
  mutable std::vector<Tensor>
      in_flight_;  // kept, or the allocator would hand their memory to the other stream
  cuda::Watchdog watchdog_{[this](double seconds) { look("a step or its collectives", seconds); }};
};

}  // namespace

std::shared_ptr<const Communicator> nccl_world(const Communicator& host, double timeout_seconds) {
  return std::make_shared<NcclCommunicator>(host, timeout_seconds);
}

}  // namespace mantissa
