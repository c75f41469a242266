#include "models/hf/load_weights.h"

#include <algorithm>
#include <cstring>

#include "autograd/frozen_storage.h"
#include "core/check.h"
#include "kernels/elementwise.h"
#include "kernels/layout.h"
#include "kernels/quantize.h"

namespace mantissa {
namespace {

bool have_equal_values(const WeightFiles& files, const StoredTensor& a, const StoredTensor& b) {
  constexpr int64_t kStretch = int64_t{1} << 20;
  for (int64_t first = 0; first < a.shape.elements(); first += kStretch) {
    const int64_t count = std::min(kStretch, a.shape.elements() - first);
    const Tensor x = kernels::converted(files.read(a, first, count), DType::fp32),
                 y = kernels::converted(files.read(b, first, count), DType::fp32);
    if (std::memcmp(x.data(), y.data(), x.bytes()) != 0) return false;
  }
  return true;
}

// A tied matrix may be stored under the embedding's name or the head's, or under both if they are equal.
StoredTensor claim_tied(const StoredPart& embedding, Unclaimed& unclaimed) {
  if (!unclaimed.has(kHeadName)) return unclaimed.claim(embedding.name, embedding.shape);
  StoredTensor head = unclaimed.claim(kHeadName, embedding.shape);
  require(!unclaimed.has(embedding.name) ||
              have_equal_values(*unclaimed.files(), head, unclaimed.claim(embedding.name, embedding.shape)),
          "{}: {} differs from {}, but config.json says that they are tied; set tie_word_embeddings to false",
          unclaimed.files()->path(), kHeadName, embedding.name);
  return head;
}

Initializer claim_stacked(const StoredParameter& stored, Unclaimed& unclaimed) {
  const Shape& own = stored.parameter->shape();
  const auto [count, index] = *stored.parameter->expert_role();
  return [files = unclaimed.files(),
          all = unclaimed.claim(stored.stacked, index ? Shape{count, own[0], own[1]} : own),
          first = index.value_or(0) * own.elements()](const Tensor& part, const Noise& place) {
    kernels::convert(files->read(all, first + place.first, part.elements()), part);
  };
}

Initializer claim_plain(const StoredParameter& stored, bool is_tied, Unclaimed& unclaimed) {
  if (!stored.stacked.empty() && stored.parameter->shape().rank() == 2 && unclaimed.has(stored.stacked))
    return claim_stacked(stored, unclaimed);
  std::vector<StoredTensor> pieces;
  pieces.reserve(stored.parts.size());
  for (const StoredPart& part : stored.parts)
    pieces.push_back(is_tied ? claim_tied(part, unclaimed) : unclaimed.claim(part.name, part.shape));
  if (stored.transposed) {
    return made_whole([files = unclaimed.files(), piece = pieces[0]](const RandomStream& /*unused*/) {
      return kernels::converted(kernels::transpose(files->read(piece), 0, 1), DType::fp32);
    });
  }
  return [files = unclaimed.files(), pieces](const Tensor& part, const Noise& place) {
    for (int64_t start = 0; const StoredTensor& piece : pieces) {
      const int64_t first = std::max(start, place.first);
      const int64_t count = std::min(start + piece.shape.elements(), place.first + part.elements()) - first;
      if (count > 0)
        kernels::convert(files->read(piece, first - start, count), part.slice(first - place.first, count));
      start += piece.shape.elements();
    }
  };
}

}  // namespace

void load_stored_weights(LanguageModel& model, const std::shared_ptr<const WeightFiles>& files,
                         const PackedLayout* layout) {
  Unclaimed unclaimed(files);
  const std::vector<DecoderLayer*> layers = model.layers();
  std::vector<std::function<void()>> assignments;
  for (const StoredParameter& stored : stored_parameters(model)) {
    Parameter& parameter = *stored.parameter;
    const PackedSource packed = layout != nullptr ? layout->claim(stored, unclaimed) : nullptr;
    if (packed && (stored.layer != nullptr || &parameter == model.embeddings()[0]->parameters()[0])) {
      assignments.emplace_back([&parameter, packed] { FrozenStorage::assign_packed(parameter, packed); });
    } else {
      // A quantised table of positions is small, and is dequantised.
      const Initializer values =
          packed ? made_whole([packed](const RandomStream& /*unused*/) {
            return kernels::dequantize(packed().matrix());
          })
                 : claim_plain(stored, model.config().is_tied() && parameter.is_head(), unclaimed);
      assignments.emplace_back([&parameter, values] { parameter.assign(values); });
    }
    if (layout == nullptr || stored.block < 0 || stored.layer != layers[stored.block]->projections()[0].layer)
      continue;
    const std::string projection = stored.parts[0].module();
    assignments.emplace_back(
        [layer = layers[stored.block],
         rounding = layout->claim_kv_rounding(projection.substr(0, projection.rfind('.')), unclaimed)] {
          layer->kv_rounding = rounding;
        });
  }
  unclaimed.require_none_left();
  for (const auto& assign : assignments) assign();
}

}  // namespace mantissa
