// A stand-in for NCCL, built on MPI. A collective touches its buffers only when its stream reaches it.
#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "tests/emulator/cudart.h"
#include "tests/emulator/elements.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/streams.h"
#include "tests/emulator/wire.h"

using namespace mantissa::emulator;

// A communicator is never freed, because collectives that are still queued refer to it.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  MPI_Comm ranks = MPI_COMM_NULL;
  int rank = 0, size = 0;
  bool blocking = true;
  bool ended = false;
  int64_t collectives = 0, unfinished = 0;
  ncclResult_t failure = ncclSuccess;
  std::function<void()> in_progress;
};

namespace {

const char* last_error = "";
Wire so_far;

// A non-blocking communicator defers `action` until the next call of `ncclCommGetAsyncError`.
ncclResult_t call(ncclComm_t comm, const std::function<void()>& action) {
  demand(!comm->ended, "NCCL is called on a communicator that has ended");
  demand(!comm->in_progress, "NCCL is called while its last call is in progress");
  if (comm->blocking) {
    action();
    return comm->failure;
  }
  comm->in_progress = action;
  return ncclInProgress;
}

size_t size_of(ncclDataType_t type) {
  if (type == ncclUint8) return 1;
  return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 4;
}

// Reduces `count` elements, starting at `first`, over all ranks. `of_ranks` holds `stride` elements from each
// rank. Like a ring all-reduce, this rounds the sum after adding each rank.
void reduce(const std::vector<std::byte>& of_ranks, size_t stride, size_t first, size_t count,
            ncclDataType_t type, ncclRedOp_t op, void* out) {
  demand(type == ncclInt32 ? op == ncclMax : op == ncclSum && type != ncclUint8,
         "this reduction is not emulated");
  const cudaDataType_t floating =
      type == ncclFloat32 ? CUDA_R_32F : (type == ncclFloat16 ? CUDA_R_16F : CUDA_R_16BF);
  std::memcpy(out, &of_ranks[first * size_of(type)], count * size_of(type));
  for (size_t start = first + stride; start * size_of(type) < of_ranks.size(); start += stride) {
    const std::byte* terms = &of_ranks[start * size_of(type)];
    for (size_t i = 0; i < count; ++i) {
      if (type == ncclInt32) {
        static_cast<int32_t*>(out)[i] =
            std::max(static_cast<int32_t*>(out)[i], reinterpret_cast<const int32_t*>(terms)[i]);
      } else {
        write_element(out, floating, i, read_element(out, floating, i) + read_element(terms, floating, i));
      }
    }
  }
}

// NCCL allows `slice` to overlap `whole` only if it is exactly this rank's part of `whole`.
void check_slice(ncclComm_t comm, const void* slice, const void* whole, size_t slice_bytes) {
  const auto* first = static_cast<const std::byte*>(whole);
  const auto* own = static_cast<const std::byte*>(slice);
  demand(is_on_device(slice, slice_bytes) && is_on_device(whole, slice_bytes * comm->size),
         "a buffer of NCCL's is too small");
  demand(own == first + slice_bytes * comm->rank || own + slice_bytes <= first ||
             own >= first + slice_bytes * comm->size,
         "NCCL's buffers overlap");
}

// Queues a collective that gathers every rank's `send` buffer, in rank order, and passes the bytes to `use`.
ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, const void* send, size_t bytes,
                        const std::function<void(const std::vector<std::byte>&)>& use) {
  demand(is_on_device(send, bytes) && bytes <= INT_MAX,
         "NCCL is to send {} bytes, which the allocation on the device lacks", bytes);
  struct Exchange {
    std::vector<std::byte> all;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  const bool late = ++comm->collectives > 20 && comm->rank == 1;
  if (late && has_fault("nccl-fails")) comm->failure = ncclRemoteError;
  const bool stalls = late && (has_fault("nccl-stalls") || has_fault("nccl-fails"));
  ++comm->unfinished;
  const auto work = [=, exchange = std::make_shared<Exchange>()] {
    if (comm->ended || stalls) return comm->ended;
    if (exchange->request == MPI_REQUEST_NULL) {
      exchange->all.resize(bytes * comm->size);
      std::memcpy(exchange->all.data() + bytes * comm->rank, send, bytes);
      MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, exchange->all.data(), static_cast<int>(bytes), MPI_BYTE,
                     comm->ranks, &exchange->request);
    }
    // Poll for up to 20 ms. Returning at once would also be correct, but each retry changes the protection of
    // all device memory, which is slow.
    int arrived = 0;
    for (const double start = MPI_Wtime(); arrived == 0 && MPI_Wtime() < start + 0.02;)
      MPI_Test(&exchange->request, &arrived, MPI_STATUS_IGNORE);
    if (arrived == 0) return false;
    use(exchange->all);
    --comm->unfinished;
    return true;
  };
  return call(comm, [=] { enqueue_work(stream, work); });
}

// The sends and receives of the open group.
struct Message {
  bool is_send;
  void* data;
  size_t bytes;
  int peer;
};

struct Group {
  bool is_open = false;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Message> messages;
};

Group group;

ncclResult_t add_to_group(const Message& message, ncclComm_t comm, cudaStream_t stream) {
  demand(group.is_open, "a send or receive outside a group may deadlock");
  demand(group.messages.empty() || (group.comm == comm && group.stream == stream),
         "a group that spans communicators or streams is not emulated");
  demand(is_on_device(message.data, message.bytes) && message.bytes <= INT_MAX,
         "a buffer of NCCL's is too small");
  demand(message.peer >= 0 && message.peer < comm->size, "NCCL has no rank {}", message.peer);
  group.comm = comm;
  group.stream = stream;
  group.messages.push_back(message);
  return ncclSuccess;
}

// A group holds its stream until all of its messages have arrived, and a send is not buffered.
ncclResult_t queue_group(const Group& closed) {
  struct Progress {
    std::vector<std::vector<std::byte>> copies;
    std::vector<MPI_Request> requests;
  };
  ncclComm_t comm = closed.comm;
  ++comm->unfinished;
  const auto work = [comm, messages = closed.messages, progress = std::make_shared<Progress>()] {
    if (comm->ended) return true;
    auto& [copies, requests] = *progress;
    for (size_t index = requests.size(); index < messages.size(); ++index) {
      const auto& [is_send, data, bytes, peer] = messages[index];
      std::byte* copy = copies.emplace_back(bytes).data();
      if (is_send) std::memcpy(copy, data, bytes);
      is_send ? MPI_Issend(copy, static_cast<int>(bytes), MPI_BYTE, peer, 0, comm->ranks,
                           &requests.emplace_back())
              : MPI_Irecv(copy, static_cast<int>(bytes), MPI_BYTE, peer, 0, comm->ranks,
                          &requests.emplace_back());
    }
    int arrived = 0;
    std::vector<MPI_Status> statuses(requests.size());
    for (const double start = MPI_Wtime(); arrived == 0 && MPI_Wtime() < start + 0.02;)
      PMPI_Testall(static_cast<int>(requests.size()), requests.data(), &arrived, statuses.data());
    if (arrived == 0) return false;
    for (size_t index = 0; index < messages.size(); ++index) {
      if (messages[index].is_send) continue;
      int bytes = 0;
      MPI_Get_count(&statuses[index], MPI_BYTE, &bytes);
      demand(std::cmp_equal(bytes, messages[index].bytes), "a send and its receive differ in size");
      std::memcpy(messages[index].data, copies[index].data(), messages[index].bytes);
    }
    --comm->unfinished;
    return true;
  };
  return call(comm, [stream = closed.stream, work] { enqueue_work(stream, work); });
}

}  // namespace

const Wire& mantissa::emulator::wire() { return so_far; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NCCL's are in camel case
ncclResult_t ncclGetVersion(int* version) {
  *version = has_fault("nccl-old") ? 21805 : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t status) {
  return status == ncclRemoteError ? "remote process exited or there was a network error" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::ranges::generate(id->internal, std::mt19937(std::random_device()()));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  ncclComm_t comm = *handle = new ncclComm{.rank = rank, .size = size, .blocking = config->blocking != 0};
  return call(comm, [comm, id] {
    struct Member {
      size_t host;
      int gpu;
    };
    const char* host = std::getenv("NCCL_HOSTID");
    const Member own{std::hash<std::string_view>()(host != nullptr ? host : ""), current_gpu()};
    std::vector<Member> members(comm->size);
    int color = 0;
    std::memcpy(&color, id.internal, sizeof color);
    MPI_Comm_split(MPI_COMM_WORLD, color & INT_MAX, comm->rank, &comm->ranks);
    int met = 0;
    MPI_Comm_size(comm->ranks, &met);
    demand(met == comm->size, "the ranks' NCCL ids differ, so they would never meet");
    MPI_Allgather(&own, sizeof own, MPI_BYTE, members.data(), sizeof own, MPI_BYTE, comm->ranks);
    if (std::ranges::count_if(members,
                              [&](const Member& m) { return m.host == own.host && m.gpu == own.gpu; }) == 1)
      return;
    comm->failure = ncclInvalidUsage;
    last_error = "Duplicate GPU detected";
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  demand(!comm->ended, "NCCL is asked about a communicator that has ended");
  *state = comm->in_progress ? ncclInProgress : comm->failure;
  if (comm->in_progress) std::exchange(comm->in_progress, nullptr)();
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, send, count * size_of(type), [=](const std::vector<std::byte>& all) {
    reduce(all, count, 0, count, type, op, receive);
  });
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  check_slice(comm, receive, send, count * size_of(type));
  so_far.scattered += static_cast<int64_t>(count * size_of(type)) * comm->size;
  return collective(comm, stream, send, count * size_of(type) * comm->size,
                    [=](const std::vector<std::byte>& all) {
                      reduce(all, count * comm->size, count * comm->rank, count, type, op, receive);
                    });
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  check_slice(comm, send, receive, count * size_of(type));
  so_far.gathered += static_cast<int64_t>(count * size_of(type)) * comm->size;
  return collective(comm, stream, send, count * size_of(type),
                    [=](const std::vector<std::byte>& all) { std::memcpy(receive, all.data(), all.size()); });
}

ncclResult_t ncclGroupStart() {
  demand(!std::exchange(group.is_open, true), "nested groups are not emulated");
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  demand(group.is_open && !group.messages.empty(), "ncclGroupEnd has no calls to end");
  return queue_group(std::exchange(group, {}));
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group({true, const_cast<void*>(data), count * size_of(type), peer}, comm, stream);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group({false, data, count * size_of(type), peer}, comm, stream);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return call(comm, [comm] {
    demand(comm->unfinished == 0, "NCCL is finalised with collectives still queued");
    MPI_Comm_free(&comm->ranks);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  demand(comm->ranks == MPI_COMM_NULL, "NCCL is destroyed before it is finalised, which may block");
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  demand(!std::exchange(comm->ended, true), "an NCCL communicator is ended twice");
  return ncclSuccess;
}

// A real GPU keeps working while its host waits for other hosts, which may themselves be waiting for this
// GPU's part of a collective. Mantissa polls with MPI_Testall, so this override (through MPI's profiling
// interface) advances the streams during a long wait.
int MPI_Testall(int count, MPI_Request requests[], int* all, MPI_Status statuses[]) {
  static double waiting_since = 0;
  const int status = PMPI_Testall(count, requests, all, statuses);
  if (*all != 0 || waiting_since == 0) waiting_since = *all != 0 ? 0 : MPI_Wtime();
  if (*all == 0 && MPI_Wtime() > waiting_since + 0.01) advance_all_streams();
  return status;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
