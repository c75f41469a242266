#include "tests/support/fixture_models.h"

#include "autograd/loss.h"
#include "core/safetensors.h"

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

std::unique_ptr<Transformer> load_model(const ModelFolder& stored) {
  auto model = std::make_unique<Transformer>(stored.config());
  stored.load_into(*model);
  model->initialize(1, device());
  return model;
}

void patch_json(const std::filesystem::path& file, const std::string& patch) {
  Json json = exists(file) ? read_json_object(file) : Json::object();
  json.merge_patch(Json::parse(patch));
  write_file(file, json.dump());
}

void rename_tensors(const std::filesystem::path& file,
                    const std::function<std::string(const std::string&)>& rename) {
  const SafetensorsReader reader(file);
  std::vector<StoredTensor> kept;
  std::vector<Tensor> contents;
  for (const StoredTensor& tensor : reader.tensors()) {
    if (rename(tensor.name).empty()) continue;
    kept.push_back({rename(tensor.name), tensor.type, tensor.shape});
    contents.push_back(reader.read(tensor));
  }
  write_safetensors(file, kept, {}, [&](size_t index, int64_t /*written*/) { return contents[index]; });
}

double loss_of(Transformer& model, const Batch& batch) {
  const Batch moved = batch.to(device());
  const Loss loss = cross_entropy(model(moved.inputs), moved.targets);
  return loss.sum().value().item() / loss.count().item();
}

}  // namespace mantissa::test
