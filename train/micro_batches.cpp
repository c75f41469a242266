#include "train/micro_batches.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace mantissa {
namespace {

TokenShare::Range share_of(int64_t samples, const Mesh& mesh) {
  const auto [share, shares] = mesh.batch_share();
  const int64_t first = ceil_div(samples * share, shares);
  return {first, ceil_div(samples * (share + 1), shares) - first};
}

}  // namespace

void check_batch(const Batch& batch) {
  require(batch.inputs.defined() && batch.inputs.shape().rank() >= 1 && batch.samples() >= 1,
          "a batch needs inputs, with at least one sample along their first axis");
  const auto check = [&](std::string_view name, const Tensor& tensor) {
    require(!tensor.defined() || (tensor.shape().rank() >= 1 && tensor.shape()[0] == batch.samples()),
            "a batch's inputs of shape {} and {} of shape {} differ in their samples", batch.inputs.shape(),
            name, tensor.shape());
  };
  check("targets", batch.targets);
  for (const auto& [name, tensor] : batch.extras) check(name, tensor);
}

int64_t terms_in(const Batch& batch) {
  return std::max(batch.targets.defined() ? batch.targets.elements() : 0, batch.samples());
}

HeldBatch::HeldBatch(Batch rows, int64_t first, int64_t samples)
    : rows(std::move(rows)), first(first), samples(samples) {
  check_batch(this->rows);
  if (samples < 0) this->samples = this->rows.samples();
}

TokenShare::Range HeldBatch::needed_of(int64_t samples, const Mesh& mesh) {
  const auto [first, count] = share_of(samples, mesh);
  return {std::min(first, samples - 1), std::max<int64_t>(count, 1)};
}

MicroBatches::MicroBatches(const HeldBatch& batch, const Mesh& mesh, int64_t most_samples, Device device)
    : samples_(share_of(batch.samples, mesh).count) {
  const auto [first, count] = HeldBatch::needed_of(batch.samples, mesh);
  first_sample_ = first;
  rows_ = batch.rows.slice(first - batch.first, count).to(device);
  const int64_t largest = ceil_div(batch.samples, mesh.batch_share().count);
  count_ = ceil_div(mesh.layout.runs_in_lockstep() ? largest : samples_,
                    mesh.layout.micro_batch_for(largest, most_samples));
}

TokenShare::Range MicroBatches::range_of(int64_t index) const {
  if (is_filler(index)) return {0, 1};
  return {start_of(index), start_of(index + 1) - start_of(index)};
}

ForwardContext MicroBatches::placed(ForwardContext context, int64_t index) const {
  context.random.first_sample = first_sample_ + range_of(index).first;
  context.random.samples = range_of(index).count;
  return context;
}

}  // namespace mantissa
