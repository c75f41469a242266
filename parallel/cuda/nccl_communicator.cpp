#include "parallel/nccl_communicator.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "parallel/cuda/nccl_session.h"

namespace mantissa {
namespace {

ncclDataType_t type_of(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case DType::fp32: return ncclFloat32;
    case DType::bf16: return ncclBfloat16;
    case DType::fp16: return ncclFloat16;
    case DType::int32: return ncclInt32;
    case DType::u8: break;
  }
  return ncclUint8;
}

class NcclCommunicator final : public Communicator, NonCopyable {
 public:
  NcclCommunicator(std::shared_ptr<const Communicator> host, std::shared_ptr<cuda::NcclSession> session)
      : host_(std::move(host)), session_(std::move(session)), ranks_(session_->open(*host_)) {}
  ~NcclCommunicator() override { session_->close(ranks_); }

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }
  int ranks_on_node() const override { return host_->ranks_on_node(); }
  const Communicator& hosts() const override { return *host_; }
  int64_t host_max(int64_t number) const override { return host_->host_max(number); }
  std::vector<std::string> host_all_gather(const std::string& text) const override {
    return host_->host_all_gather(text);
  }

  std::shared_ptr<const Communicator> split(int group) const override {
    return std::make_shared<NcclCommunicator>(host_->split(group), session_);
  }

  Pending all_reduce_sum(const Tensor& tensor) const override { return reduce(tensor, ncclSum); }
  Pending all_reduce_max(const Tensor& tensor) const override { return reduce(tensor, ncclMax); }

  Pending reduce_scatter(const Tensor& tensor) const override {
    const Tensor own = own_slice(tensor);
    return session_->begin(ranks_, {tensor}, "ncclReduceScatter", [&](cudaStream_t stream) {
      return session_->nccl.ncclReduceScatter(tensor.data(), own.data(), own.elements(), type_of(own),
                                              ncclSum, ranks_, stream);
    });
  }

  Pending all_gather(const Tensor& tensor) const override {
    const Tensor own = own_slice(tensor);
    return session_->begin(ranks_, {tensor}, "ncclAllGather", [&](cudaStream_t stream) {
      return session_->nccl.ncclAllGather(own.data(), tensor.data(), own.elements(), type_of(own), ranks_,
                                          stream);
    });
  }

 private:
  void post(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) const override {
    std::vector<Tensor> tensors;
    for (const auto* transfers : {&sends, &receives})
      std::ranges::transform(*transfers, std::back_inserter(tensors), &Transfer::tensor);
    session_->begin(ranks_, tensors, "ncclSend and ncclRecv", [&](cudaStream_t stream) {
      const cuda::NcclSession::Functions& nccl = session_->nccl;
      // A call that fails within a group also fails the group's end, which reports it.
      nccl.ncclGroupStart();
      for (const auto& [peer, tensor] : sends)
        nccl.ncclSend(tensor.data(), tensor.bytes(), ncclUint8, peer, ranks_, stream);
      for (const auto& [peer, tensor] : receives)
        nccl.ncclRecv(tensor.data(), tensor.bytes(), ncclUint8, peer, ranks_, stream);
      return nccl.ncclGroupEnd();
    });
  }

  Pending reduce(const Tensor& tensor, ncclRedOp_t op) const {
    return session_->begin(ranks_, {tensor}, "ncclAllReduce", [&](cudaStream_t stream) {
      return session_->nccl.ncclAllReduce(tensor.data(), tensor.data(), tensor.elements(), type_of(tensor),
                                          op, ranks_, stream);
    });
  }

  std::shared_ptr<const Communicator> host_;
  std::shared_ptr<cuda::NcclSession> session_;
  ncclComm_t ranks_;
};

}  // namespace

std::shared_ptr<const Communicator> nccl_world(const std::shared_ptr<const Communicator>& host) {
  return std::make_shared<NcclCommunicator>(host, std::make_shared<cuda::NcclSession>());
}

}  // namespace mantissa
