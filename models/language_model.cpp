#include "models/language_model.h"

#include "autograd/recompute.h"
#include "core/check.h"

namespace mantissa {

Logits LanguageModel::forward(const Tensor& tokens, const Sequences& sequences, KvCache* cache) {
  require(cache == nullptr || !is_recording(),
          "there is no gradient through a key-value cache; use it under NoGrad");
  Embedded start = embed(tokens, cache != nullptr ? cache->length() : 0, sequences.positions,
                         cache != nullptr ? cache->capacity() : 0);
  Residual x = std::move(start.x);
  for (size_t index = 0; DecoderLayer * layer : layers()) {
    x = cache != nullptr ? layer->forward(x, start.turns, sequences, &cache->layer(index++))
                         : recomputable([layer, x, cos_sin = start.turns, sequences] {
                             return layer->forward(x, cos_sin, sequences, nullptr);
                           });
  }
  return logits(x);
}

}  // namespace mantissa
