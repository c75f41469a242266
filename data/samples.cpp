#include "data/samples.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/host_device.h"
#include "data/corpus_parts.h"
#include "data/shuffle.h"

namespace mantissa {
namespace {

Batches packed_in_order(const std::shared_ptr<const Packing>& packing, int64_t batch, int64_t context) {
  return {ceil_div(packing->rows(), std::min(batch, packing->rows())), [=](int64_t index) {
            Batch rows = blank_batch(std::min(batch, packing->rows() - index * batch), context, true);
            for (int64_t row = 0; row < rows.samples(); ++row)
              packing->fill(index * batch + row, rows.slice(row, 1));
            return rows;
          }};
}

}  // namespace

TrainingSamples::TrainingSamples(const Dataset& data, const WindowOptions& options)
    : options_(options), has_packed_(data.has_packed()) {
  for (const Source& source : data.sources) {
    // Sources of one size would otherwise be shuffled alike.
    const uint64_t seed = options.seed + 0x9E3779B97F4A7C15U * streams_.size();
    if (source.is_packed) {
      Packing packing(source.corpus, {options.context});
      const int64_t rows = packing.rows();
      streams_.push_back({source.corpus, std::move(packing), rows, seed});
    } else {
      const TrainingWindows windows(source.corpus, {options.batch, options.context, seed});
      streams_.push_back({source.corpus, windows, windows.per_epoch(), seed});
    }
  }
  double rest = 0;
  for (size_t at = streams_.size(); at-- > 0;) {
    const double weight = data.sources[at].weight.value_or(static_cast<double>(streams_[at].count));
    rest += weight;
    streams_[at].share = std::llround(std::ldexp(weight / rest, 32));
  }
}

int64_t TrainingSamples::per_epoch() const {
  int64_t count = 0;
  for (const Stream& stream : streams_) count += stream.count;
  return count;
}

// Of the first n samples, a source has given n times its share, rounded. So every batch has nearly the exact
// mixture, and no count needs to be saved.
std::pair<const TrainingSamples::Stream&, int64_t> TrainingSamples::place_of(int64_t sample) const {
  require(sample >= 0, "there is no sample {}", sample);
  for (auto stream = streams_.begin();; ++stream) {
    const auto given = [&](int64_t count) {
      return static_cast<int64_t>((static_cast<__uint128_t>(count) * stream->share + (1U << 31)) >> 32);
    };
    if (given(sample + 1) > given(sample)) return {*stream, given(sample)};
    sample -= given(sample);
  }
}

Batch TrainingSamples::from_sample(int64_t sample, int64_t count) const {
  Batch batch = blank_batch(count, options_.context, has_packed_);
  for (int64_t row = 0; row < count; ++row) {
    const auto [stream, own] = place_of(sample + row);
    const Batch into = batch.slice(row, 1);
    if (const auto* packing = std::get_if<Packing>(&stream.rows)) {
      packing->fill(shuffled(own, stream.count, stream.seed), into);
    } else {
      CorpusParts::read_shifted(stream.corpus, std::get<TrainingWindows>(stream.rows).start_of(own),
                                into.inputs.ints(), into.targets.ints());
    }
  }
  return batch;
}

TrainingSamples::Origin TrainingSamples::origin_of(int64_t sample) const {
  const auto [stream, own] = place_of(sample);
  if (const auto* packing = std::get_if<Packing>(&stream.rows))
    return {stream.corpus, packing->starts_in(shuffled(own, stream.count, stream.seed))};
  return {stream.corpus, {std::get<TrainingWindows>(stream.rows).start_of(own)}};
}

std::vector<const Packing*> TrainingSamples::packings() const {
  std::vector<const Packing*> all;
  for (const Stream& stream : streams_) {
    if (const auto* packing = std::get_if<Packing>(&stream.rows)) all.push_back(packing);
  }
  return all;
}

MeasuredBatches batches_in_order(const Dataset& data, int64_t batch, const PackingOptions& options) {
  require(options.max_tokens >= 0, "`max_tokens` must be 0, for all, or more, not {}", options.max_tokens);
  const auto weight_of = [](const Source& source) {
    return source.weight.value_or(static_cast<double>(source.corpus.size()));
  };
  double weights = 0;
  for (const Source& source : data.sources) weights += weight_of(source);
  MeasuredBatches all;
  std::vector<Batches> parts;
  for (const Source& source : data.sources) {
    PackingOptions own = options;
    const double share = static_cast<double>(options.max_tokens) * (weight_of(source) / weights);
    if (options.max_tokens > 0) own.max_tokens = std::llround(std::clamp(share, 1.0, 0x1p62));
    if (source.is_packed) {
      const auto packing = std::make_shared<const Packing>(source.corpus, own);
      std::ranges::copy(packing->notes(), std::back_inserter(all.notes));
      parts.push_back(packed_in_order(packing, batch, options.context));
    } else {
      parts.push_back(consecutive_windows(source.corpus, {batch, options.context}, own.max_tokens));
    }
    all.batches.count += parts.back().count;
  }
  all.batches.at = [parts](int64_t index) {
    auto part = parts.begin();
    for (; index >= part->count; ++part) index -= part->count;
    return part->at(index);
  };
  return all;
}

}  // namespace mantissa
