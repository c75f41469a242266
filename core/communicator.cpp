#include "core/communicator.h"

namespace mantissa {
namespace {

class LoneRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  int ranks_on_node() const override { return 1; }
  std::shared_ptr<const Communicator> split(int /*group*/) const override { return lone_rank(); }
  Pending sum(const Tensor& /*tensor*/) const override { return {}; }
  Pending maximum(const Tensor& /*tensor*/) const override { return {}; }
  Pending scatter_sum(const Tensor& /*tensor*/) const override { return {}; }
  Pending gather_slices(const Tensor& /*tensor*/) const override { return {}; }
  int64_t largest(int64_t number) const override { return number; }
  std::vector<std::string> gather(const std::string& text) const override { return {text}; }
};

}  // namespace

std::shared_ptr<const Communicator> lone_rank() { return std::make_shared<LoneRank>(); }

}  // namespace mantissa
