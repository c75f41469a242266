#include "models/tapped_forward.h"

#include "autograd/ops.h"

namespace mantissa {

ModelStates forward_tapped(LanguageModel& model, LanguageModel::Embedded start, const Sequences& sequences,
                           std::span<const int64_t> taps, FunctionRef<LayerCache*(size_t layer)> cache_of) {
  Residual x = std::move(start.x);
  std::vector<Var> streams(taps.size());
  for (int64_t index = 0; DecoderLayer * layer : model.layers()) {
    for (size_t tap = 0; tap < taps.size(); ++tap) {
      if (taps[tap] == index)
        streams[tap] = to(x.branch.defined() ? x.stream + x.branch : x.stream, autocast_dtype());
    }
    x = layer->forward(x, start.turns, sequences, cache_of(index++));
  }
  const Logits logits = model.logits(x);
  return {logits, taps.empty() ? logits.hidden.value() : concatenate(streams, -1).value()};
}

}  // namespace mantissa
