#include "inference/paged_model.h"

#include <algorithm>

#include "autograd/chunked_head.h"
#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"
#include "core/check.h"
#include "kernels/embedding.h"

namespace mantissa {

void TokenPass::add(int32_t token, int64_t trunk, uint64_t branch, int32_t first) {
  paged.add(static_cast<int32_t>(trunk), branch, first);
  tokens.push_back(token);
  positions.push_back(paged.rows().back().position() - first);
}

void TokenPass::seal(Device device) {
  paged.seal(device);
  token_ids = ids_on(device, tokens).reshape({size(), 1});
  position_ids = ids_on(device, positions).reshape({size(), 1});
}

Tensor ids_on(Device device, const std::vector<int32_t>& values) {
  return Tensor::from_ints({std::ssize(values)}, values).to(device);
}

Tensor rows_of(const Tensor& matrix, const std::vector<int32_t>& rows) {
  return kernels::embed(matrix.matrix(), ids_on(matrix.device(), rows), matrix.dtype());
}

Tensor logits_of(const Logits& all, const Tensor& hidden) {
  require(all.head != nullptr, "the logits have no head");
  const Tensor out = Tensor::empty({hidden.rows(), all.head->shape()[0]}, DType::fp32, hidden.device());
  if (hidden.rows() > 0) PrecisionPlan::layer_for(*all.head)->forward(hidden.matrix(), nullptr, out, false);
  return capped(out, all.cap).value();
}

Device device_of(const Module& model) {
  const std::vector<Parameter*>& parameters = model.parameters();
  require(!any_is_spread(parameters),
          "the model is spread over the ranks; save it, and load it into a model that no Engine holds");
  if (parameters.empty()) return Device::cpu;
  // Asking for a frozen parameter's value may convert all of it, so ask the smallest.
  const auto size = [](const Parameter* parameter) { return parameter->shape().elements(); };
  return std::ranges::min(parameters, {}, size)->value().device();
}

ModelStates forward_paged(LanguageModel& model, PagedCache& cache, const TokenPass& pass,
                          std::span<const int64_t> taps) {
  return forward_tapped(model, model.embed(pass.token_ids, 0, pass.position_ids, pass.capacity), {}, taps,
                        [&](size_t layer) { return &cache.layer(layer, pass.paged); });
}

}  // namespace mantissa
