#pragma once

#include <nccl.h>

#include <set>

#include "core/communicator.h"
#include "core/cuda/library.h"
#include "core/cuda/stream.h"
#include "core/function_ref.h"

namespace mantissa::cuda {

// The state that all NCCL communicators of a mesh share. They fail together, and they use one stream, so that
// every GPU runs the collectives in an order that cannot deadlock.
class NcclSession : NonCopyable {
 public:
  NcclSession();
  ~NcclSession();

  ncclComm_t open(const Communicator& hosts);
  // Destroys a communicator. Only a clean shutdown waits for the other ranks, because after a failure they
  // may never arrive.
  void close(ncclComm_t ranks) noexcept;

  // Calls `collective` to queue its work on the NCCL stream, ordered after the compute kernels queued so far.
  Pending begin(ncclComm_t ranks, std::vector<Tensor> tensors, const char* name,
                FunctionRef<ncclResult_t(cudaStream_t)> collective);

  struct Functions {
    const Library& library = Library::nccl();
    MANTISSA_IMPORT(library, ncclAllGather);
    MANTISSA_IMPORT(library, ncclAllReduce);
    MANTISSA_IMPORT(library, ncclCommAbort);
    MANTISSA_IMPORT(library, ncclCommDestroy);
    MANTISSA_IMPORT(library, ncclCommFinalize);
    MANTISSA_IMPORT(library, ncclCommGetAsyncError);
    MANTISSA_IMPORT(library, ncclCommInitRankConfig);
    MANTISSA_IMPORT(library, ncclGetErrorString);
    MANTISSA_IMPORT(library, ncclGetLastError);
    MANTISSA_IMPORT(library, ncclGetUniqueId);
    MANTISSA_IMPORT(library, ncclGroupEnd);
    MANTISSA_IMPORT(library, ncclGroupStart);
    MANTISSA_IMPORT(library, ncclRecv);
    MANTISSA_IMPORT(library, ncclReduceScatter);
    MANTISSA_IMPORT(library, ncclSend);
  };
  const Functions nccl;

 private:
  void abandon();
  void check(ncclResult_t status, const char* during);
  // Throws if NCCL has failed or the time is up. Returns whether a call is still in progress.
  bool look(const char* during, double seconds_waited);
  void complete(ncclResult_t status, const char* call);

  int exceptions_at_start_;
  // Orders the NCCL stream after the compute stream. One event serves every collective, because a stream wait
  // uses the event's record at the time of the call.
  Event meeting_;
  cudaStream_t stream_ = nullptr;
  std::set<ncclComm_t> open_;
  Watchdog watchdog_{[this](double seconds) { look("a step or its collectives", seconds); }};
};

}  // namespace mantissa::cuda
