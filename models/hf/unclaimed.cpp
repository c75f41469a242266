#include "models/hf/unclaimed.h"

#include <cmath>
#include "core/check.h"
#include "models/hf/tensor_names.h"

namespace mantissa {

Unclaimed::Unclaimed(std::shared_ptr<const WeightFiles> files) : files_(std::move(files)) {
  for (const auto& [name, tensor] : files_->tensors()) {
    const std::string bare = without_prefixes(name);
    if (is_unused_tensor(bare)) continue;
    const auto [place, is_new] = tensors_.emplace(bare, tensor);
    require(is_new, "{}: the tensors {} and {} stand for the same weights", files_->path(),
            place->second.name, name);
    left_.insert(bare);
  }
}

const StoredTensor* Unclaimed::find(const std::string& name) const {
  const auto found = tensors_.find(without_prefixes(name));
  return found != tensors_.end() ? &found->second : nullptr;
}

StoredTensor Unclaimed::claim(const std::string& name, const Shape& shape, std::string_view type) {
  require(has(name), "{}: the tensor {} is missing", files_->path(), name);
  const StoredTensor& tensor = *find(name);
  drop(name);
  require(!type.empty() || tensor.floating_dtype().has_value(),
          "{}: the tensor {} is {}; only F32, BF16 and F16 are read, so save the model in one of those",
          files_->path(), tensor.name, tensor.type);
  require(type.empty() || tensor.type == type, "{}: the tensor {} is {}, but config.json calls for {}",
          files_->path(), tensor.name, tensor.type, type);
  require(tensor.shape == shape || (tensor.shape.elements() == 1 && shape.elements() == 1),
          "{}: the tensor {} has the shape {}, but its config calls for {}", files_->path(), tensor.name,
          tensor.shape, shape);
  return tensor;
}

float Unclaimed::claim_scale(const std::string& name) {
  const float scale = files_->read(claim(name, {1})).item();
  require(scale > 0 && std::isfinite(scale), "{}: the scale {} is {}", files_->path(), name, scale);
  return scale;
}

void Unclaimed::drop(const std::string& name) { left_.erase(without_prefixes(name)); }

void Unclaimed::require_none_left() const {
  if (left_.empty()) return;
  fail("{}: the tensor {} has no place in the model that config.json describes", files_->path(),
       tensors_.at(*left_.begin()).name);
}

}  // namespace mantissa
