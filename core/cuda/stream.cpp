#include "core/cuda/stream.h"

#include <array>
#include <chrono>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/cuda/graph.h"
#include "core/gpu.h"

namespace mantissa::cuda {
namespace {

// The driver blocks a launch, with no timeout, once about a thousand are queued. So the host waits here
// first, where a watchdog can end the wait. It waits for an old event, so the GPU still has work queued.
class ComputeQueue {
 public:
  ComputeQueue() {
    gpu();
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    wanted_ = stream_;
  }

  cudaStream_t admit() {
    // Handing over as late as this also waits for whatever another library has since queued on the old
    // stream, which may still read tensors that it has freed.
    if (stream_ != wanted_) {
      handover_.record(stream_);
      handover_.hold_back(wanted_);
      stream_ = wanted_;
    }
    if (!Graph::is_capturing() && ++admitted_ % kStretch == 0) {
      Event& oldest = marks_[admitted_ / kStretch % marks_.size()];
      oldest.wait();
      oldest.record(stream_);
    }
    return stream_;
  }

  // Makes `next` the stream of later launches, and returns the one that was.
  cudaStream_t ask_for(cudaStream_t next) { return std::exchange(wanted_, next); }

 private:
  static constexpr uint64_t kStretch = 128;

  cudaStream_t stream_ = nullptr, wanted_ = nullptr;
  std::array<Event, 4> marks_;
  Event handover_;
  uint64_t admitted_ = 0;
};

ComputeQueue& compute_queue() {
  static auto* const queue = new ComputeQueue;
  return *queue;
}

std::vector<const std::function<void(double)>*>& watchdogs() {
  static auto* const all = new std::vector<const std::function<void(double)>*>;
  return *all;
}

void report_stray_index() {
  if (stray_index()->kind == StrayIndex::Kind::none) return;
  const StrayIndex stray = std::exchange(*stray_index(), {});
  if (stray.kind == StrayIndex::Kind::target) {
    fail("cross-entropy: the target {} is outside the vocabulary of {}", stray.value, stray.limit);
  }
  require(stray.kind != StrayIndex::Kind::index, "the index {} is outside an axis of {} entries", stray.value,
          stray.limit);
  fail("embedding: id {} at index {} is outside the vocabulary of {}", stray.value, stray.place, stray.limit);
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    fail(
        "this build has no code for the {}; build it again with -DMANTISSA_CUDA_ARCHITECTURES={}, or use "
        "`device` cpu",
        gpu().name, gpu().capability);
  }
  fail("CUDA failed in {}: {}", call, cudaGetErrorString(status));
}

cudaStream_t compute_stream() { return compute_queue().admit(); }

void on_stream(void* stream, FunctionRef<void()> work) {
  runtime();  // it keeps the stream on which it starts, which must be our own
  const struct Restore {
    cudaStream_t before;
    ~Restore() { compute_queue().ask_for(before); }
  } restore{compute_queue().ask_for(static_cast<cudaStream_t>(stream))};
  work();
}

void allow_shared_bytes(const void* kernel, int64_t bytes) {
  static auto* const limits = new std::map<const void*, int64_t>;
  if (bytes <= (*limits)[kernel]) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
        "cudaFuncSetAttribute");
  (*limits)[kernel] = bytes;
}

Event::Event() {
  gpu();
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
}

void Event::record(cudaStream_t stream) {
  require(!Graph::is_capturing(), "the host waits for the GPU within a step");
  check(cudaEventRecord(event_, stream), "cudaEventRecord");
}

void Event::hold_back(cudaStream_t stream) const {
  check(cudaStreamWaitEvent(stream, event_, 0), "cudaStreamWaitEvent");
}

bool Event::reached() const {
  const cudaError_t status = cudaEventQuery(event_);
  if (status != cudaErrorNotReady) check(status, "a kernel or a copy");
  return status == cudaSuccess;
}

void Event::wait() const {
  using namespace std::chrono_literals;
  for (const auto start = std::chrono::steady_clock::now(); !reached();) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    for (const auto* look : watchdogs()) (*look)(waited.count());
    if (waited > 1ms) std::this_thread::sleep_for(20us);  // yields the core to NCCL's threads in a long wait
  }
  report_stray_index();
}

Watchdog::Watchdog(std::function<void(double)> look) : look_(std::move(look)) {
  watchdogs().push_back(&look_);
}

Watchdog::~Watchdog() { std::erase(watchdogs(), &look_); }

StrayIndex* stray_index() {
  static StrayIndex* const slot = [] {
    gpu();
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(StrayIndex), cudaHostAllocMapped), "cudaHostAlloc");
    return new (memory) StrayIndex{};
  }();
  return slot;
}

}  // namespace mantissa::cuda
