#include "train/expert_loads.h"

#include <algorithm>

#include "nn/experts.h"

namespace mantissa {

ExpertLoads::ExpertLoads(const std::vector<Parameter*>& parameters)
    : count([this](const Parameter& router, const Tensor& choices) {
        const auto first = first_of_.find(&router);
        if (first == first_of_.end()) return;  // a loss may use another model too
        for (const int32_t expert : choices.ints()) ++counts_.ints()[first->second + expert];
      }) {
  int64_t experts = 0;
  for (const Parameter* parameter : parameters) {
    if (!parameter->is_router()) continue;
    routers_.push_back(parameter);
    first_of_[parameter] = experts;
    experts += parameter->shape()[0];
  }
  if (experts > 0) counts_ = Tensor::zeros({experts}, DType::int32);
}

std::vector<ExpertLoad> ExpertLoads::over(const Communicator& ranks) const {
  // FP32 counts exactly up to 16 million tokens for each expert.
  const Tensor sums = Tensor::empty(counts_.shape());
  std::ranges::transform(counts_.ints(), sums.data<float>(),
                         [](int32_t tokens) { return static_cast<float>(tokens); });
  ranks.hosts().all_reduce_sum(sums);
  std::vector<ExpertLoad> loads;
  for (const Parameter* router : routers_) {
    const std::span own = sums.floats().subspan(first_of_.at(router), router->shape()[0]);
    loads.push_back({Experts::name_of(*router), {own.begin(), own.end()}});
  }
  return loads;
}

}  // namespace mantissa
