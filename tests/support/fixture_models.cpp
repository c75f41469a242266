#include "tests/support/fixture_models.h"

#include "autograd/loss.h"

namespace mantissa::test {

const Json& recorded() {
  static const Json kExpected = read_json_object(fixture("expected.json"));
  return kExpected;
}

Batch recorded_batch(int64_t step) {
  Batch batch{Tensor::empty({3, 12}, DType::int32), Tensor::empty({3, 12}, DType::int32)};
  for (int64_t i = 0; i < 36; ++i) {
    const int64_t at = (step * 3 + i / 12) * 13 + i % 12;
    batch.inputs.ints()[i] = recorded()["windows"][at];
    batch.targets.ints()[i] = recorded()["windows"][at + 1];
  }
  return batch;
}

std::unique_ptr<Transformer> load_model(const std::filesystem::path& folder) {
  const ModelFolder stored(folder);
  auto model = std::make_unique<Transformer>(stored.config());
  stored.load_into(*model);
  model->initialize(1, device());
  return model;
}

double loss_of(Transformer& model, const Batch& batch) {
  const Batch moved = batch.to(device());
  const Loss loss = cross_entropy(model(moved.inputs), moved.targets);
  return loss.sum().value().item() / loss.count().item();
}

}  // namespace mantissa::test
