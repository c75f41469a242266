// A block takes one token and a few query heads that share a key head. If that would leave the GPU idle,
// several blocks split the keys between them, and a second kernel merges their results.
#include "kernels/paged_attention.h"

#include <algorithm>
#include <string>

#include "core/scale_rules.h"
#include "kernels/cuda/combine.h"

namespace mantissa::cuda {
namespace {

using kernels::kBlockTokens;
using kernels::kKiviGroup;
using kernels::PagedRow;
using kernels::PagedSpec;
using kernels::TokenCopy;

constexpr int kTile = 128;  // keys, and the block's threads
constexpr int kHeads = 4;
constexpr int kMostSplits = 32;
constexpr int kMostHeadSize = 1024;

using ValueOfCode = std::array<float, 256>;
using PerHead = std::array<float, kHeads>;

// One format's keys or values. Any tensor scale is 1.
struct Side {
  Side(const QuantizedTensor& matrix)
      : wide(matrix.codes),
        codes(matrix.codes.data<uint8_t>()),
        scales(matrix.block_scales),
        zero_points(matrix.zero_points),
        byte_scales(matrix.block_scales.dtype() == DType::u8 ? matrix.block_scales.data<uint8_t>() : nullptr),
        bits(matrix.spec.element.bits),
        units(static_cast<int>(matrix.codes.columns())),
        blocks(static_cast<int>(matrix.block_scales.columns())),
        block(static_cast<int>(matrix.block().columns)) {}

  // An element of the row `first + slot`, in a page that is transposed unless `slots` is 1.
  __device__ __forceinline__ float at(int64_t first, int slots, int slot, int column,
                                      const ValueOfCode& values) const {
    if (bits > 8) return wide.at(first * units + column * slots + slot);
    const int bit = column * bits;
    const float value = values[codes[first * units + bit / 8 * slots + slot] >> bit % 8 & ((1 << bits) - 1)];
    if (!scales) return value;
    const int64_t place = first * blocks + column / block * slots + slot;
    if (byte_scales != nullptr) return value * decode_minifloat(e4m3_element(), byte_scales[place]);
    return (zero_points ? value - zero_points.at(place) : value) * scales.at(place);
  }

  Values wide;
  const uint8_t* codes;
  Values scales, zero_points;
  const uint8_t* byte_scales;
  int bits, units, blocks, block;
};

struct Problem {
  Values qkv, out;
  const PagedRow* rows;
  const int32_t* tables;
  Side keys, values, recent_keys, recent_values;
  ElementFormat element;
  bool is_kivi;
  int query_heads, key_heads, size, splits;
  float scale;
  int64_t window;
  float* partials;  // [rows, query heads, splits, size + 2], where the last two are the peak and the total

  __host__ __device__ int group() const { return query_heads / key_heads; }
  __host__ __device__ int parts() const { return static_cast<int>(ceil_div(group(), kHeads)); }
};

// Where one slot's key or value lies.
struct Line {
  __device__ Line(const Problem& problem, const PagedRow& row, int head, int32_t slot, bool of_keys) {
    const int tokens = problem.is_kivi ? kKiviGroup : kBlockTokens;
    is_recent = problem.is_kivi && slot >= row.packed_slots(of_keys);
    page =
        (is_recent ? row.recent_block(slot) : problem.tables[row.table + slot / tokens]) * problem.key_heads +
        head;
    place = slot % tokens;
  }

  __device__ __forceinline__ float key(const Problem& problem, int channel, const ValueOfCode& values) const {
    if (!problem.is_kivi)
      return problem.keys.at(int64_t{page} * kBlockTokens, kBlockTokens, place, channel, values);
    return is_recent ? problem.recent_keys.at(int64_t{page} * kKiviGroup, kKiviGroup, place, channel, values)
                     : problem.keys.at(int64_t{page} * problem.size + channel, 1, 0, place, values);
  }

  __device__ __forceinline__ float value(const Problem& problem, int channel,
                                         const ValueOfCode& values) const {
    const int64_t row = int64_t{page} * (problem.is_kivi ? kKiviGroup : kBlockTokens) + place;
    return is_recent ? problem.recent_values.at(row, 1, 0, channel, values)
                     : problem.values.at(row, 1, 0, channel, values);
  }

  int32_t page;
  int16_t place;
  bool is_recent;
};

struct Weights {
  std::array<PerHead, kTile> of_keys;
  std::array<uint64_t, kTile> lines;
};

__global__ void __launch_bounds__(kTile) attend_kernel(const __grid_constant__ Problem problem) {
  const int size = problem.size, thread = static_cast<int>(threadIdx.x);
  const int split = static_cast<int>(blockIdx.x % problem.splits),
            task = static_cast<int>(blockIdx.x / problem.splits);
  const int part = task % problem.parts(), key_head = task / problem.parts() % problem.key_heads;
  const int64_t token = task / problem.parts() / problem.key_heads;
  const int first_head = key_head * problem.group() + part * kHeads,
            heads = smaller(kHeads, problem.group() - part * kHeads);
  const PagedRow row = problem.rows[token];

  auto& values = shared<ValueOfCode>();
  auto& weights = shared<Weights>();
  float *queries = shared_floats(), *mixed = queries + size * kHeads;  // both [size, kHeads]
  for (int code = thread; problem.element.packed() && code < 1 << problem.element.bits; code += kTile)
    values[code] = decode(problem.element, code);
  for (int i = thread; i < size * kHeads; i += kTile) {
    const int64_t head = token * (problem.query_heads + 2 * problem.key_heads) + first_head + i % kHeads;
    queries[i] = i % kHeads < heads ? problem.qkv.at(head * size + i / kHeads) * problem.scale : 0;
    mixed[i] = 0;
  }
  __syncthreads();

  PerHead peaks, totals{};
  unrolled<kHeads>([&](int h) { peaks[h] = -kLargestFloat; });
  const int32_t end = row.position() + 1;
  for (int32_t first = row.first_position(problem.window) + split * kTile; first < end;
       first += problem.splits * kTile) {
    const int keys = smaller(kTile, end - first);
    PerHead scores{}, fades;
    if (thread < keys) {
      const int32_t slot = row.slot_at(first + thread);
      const Line line(problem, row, key_head, slot, true), of_value(problem, row, key_head, slot, false);
      weights.lines[thread] = __builtin_bit_cast(uint64_t, of_value);
      for (int first_channel = 0; first_channel < size; first_channel += kPack) {
        const Pack key =
            pack_of([&](int i) { return line.key(problem, smaller(first_channel + i, size - 1), values); });
        unrolled([&](int i) {
          if (first_channel + i >= size) return;
          unrolled<kHeads>(
              [&](int h) { scores[h] = fmaf(queries[(first_channel + i) * kHeads + h], key[i], scores[h]); });
        });
      }
    }
    unrolled<kHeads>([&](int h) {
      const float peak = fmaxf(peaks[h], across_block(thread < keys ? scores[h] : -kLargestFloat, Largest()));
      const float weight = thread < keys ? expf(scores[h] - peak) : 0;
      weights.of_keys[thread][h] = weight;
      fades[h] = expf(peaks[h] - peak);
      peaks[h] = peak;
      totals[h] = fmaf(totals[h], fades[h], across_block(weight, Add()));
    });
    for (int channel = thread; channel < size; channel += kTile) {
      PerHead sums;
      unrolled<kHeads>([&](int h) { sums[h] = mixed[channel * kHeads + h] * fades[h]; });
      for (int key = 0; key < keys; key += kPack) {
        const Pack value = pack_of([&](int i) {
          return __builtin_bit_cast(Line, weights.lines[smaller(key + i, keys - 1)])
              .value(problem, channel, values);
        });
        unrolled([&](int i) {
          unrolled<kHeads>([&](int h) { sums[h] = fmaf(weights.of_keys[key + i][h], value[i], sums[h]); });
        });
      }
      unrolled<kHeads>([&](int h) { mixed[channel * kHeads + h] = sums[h]; });
    }
    __syncthreads();
  }

  unrolled<kHeads>([&](int h) {
    if (h >= heads) return;
    const int64_t head = token * problem.query_heads + first_head + h;
    if (problem.splits == 1) {
      for (int channel = thread; channel < size; channel += kTile)
        problem.out.store(head * size + channel, 1, {mixed[channel * kHeads + h] / totals[h]});
      return;
    }
    float* partial = problem.partials + (head * problem.splits + split) * (size + 2);
    for (int i = thread; i < size + 2; i += kTile)
      partial[i] = i < size ? mixed[i * kHeads + h] : (i == size ? peaks[h] : totals[h]);
  });
}

__global__ void merge_kernel(const float* partials, int splits, int size, Values out) {
  partials += int64_t{blockIdx.x} * splits * (size + 2);
  const float* own = partials + lane() * (size + 2);
  const bool has_split = lane() < splits;
  const float peak = across_lanes(has_split ? own[size] : -kLargestFloat, Largest());
  const float weight = has_split ? expf(own[size] - peak) : 0;
  const float total = across_lanes(has_split ? weight * own[size + 1] : 0, Add());
  auto& weights = shared<std::array<float, kMostSplits>>();
  if (warp() == 0) weights[lane()] = weight / total;
  __syncthreads();
  for (int channel = static_cast<int>(threadIdx.x); channel < size; channel += kTile) {
    float sum = 0;
    for (int split = 0; split < splits; ++split)
      sum = fmaf(weights[split], partials[split * (size + 2) + channel], sum);
    out.store(int64_t{blockIdx.x} * size + channel, 1, {sum});
  }
}

// Each block takes one head of one array, and `each` tokens. Their order matters if they move within the
// pages.
__global__ void copy_kernel(const __grid_constant__ std::array<TokenCopy, TokenCopy::kMostArrays> arrays,
                            int count, const int32_t* sources, const int32_t* targets, int each) {
  const TokenCopy& array = arrays[blockIdx.x % count];
  const int head = static_cast<int>(blockIdx.x / count % array.heads),
            first = static_cast<int>(blockIdx.x / count / array.heads) * each;
  for (int token = first; token < first + each; ++token) {
    const std::byte* from = array.from.at(sources != nullptr ? sources[token] : token, head);
    std::byte* to = array.to.at(targets[token], head);
    for (int unit = static_cast<int>(threadIdx.x); unit < array.units; unit += kTile) {
      for (int byte = 0; byte < array.unit_bytes; ++byte)
        to[unit * array.to.unit_stride + byte] = from[unit * array.from.unit_stride + byte];
    }
  }
}

class PagedAttention final : public kernels::PagedAttentionKernels {
 public:
  void attend(const Tensor& qkv, const PagedSpec& spec, const Tensor& out) const override {
    const Heads& heads = spec.heads;
    if (heads.size > kMostHeadSize)
      throw Error("on a GPU, a KV cache takes a head size of at most " + std::to_string(kMostHeadSize));
    Problem problem{qkv,
                    out,
                    spec.rows.data<PagedRow>(),
                    spec.tables.data<int32_t>(),
                    spec.pages.keys,
                    spec.pages.values,
                    spec.recent.keys,
                    spec.recent.values,
                    spec.pages.keys.spec.element,
                    spec.is_kivi(),
                    static_cast<int>(heads.queries),
                    static_cast<int>(heads.keys),
                    static_cast<int>(heads.size),
                    1,
                    spec.scale,
                    spec.window,
                    nullptr};
    // The grid depends only on the arguments' shapes, so that a captured step stays valid as its sequences
    // grow.
    const int64_t tasks = qkv.rows() * heads.keys * problem.parts();
    const int64_t most_tiles =
        ceil_div(spec.tables.elements() * (spec.is_kivi() ? kKiviGroup : kBlockTokens), kTile);
    problem.splits = static_cast<int>(
        std::min({ceil_div(resident_blocks(kTile, 512), tasks), most_tiles, int64_t{kMostSplits}}));
    const Tensor partials = problem.splits > 1
                                ? Tensor::empty({qkv.rows() * heads.queries, problem.splits, heads.size + 2},
                                                DType::fp32, Device::cuda)
                                : Tensor();
    problem.partials = partials.data<float>();
    launch(attend_kernel, {tasks * problem.splits, kTile, 2 * heads.size * int64_t{sizeof(PerHead)}},
           problem);
    if (partials.defined())
      launch(merge_kernel, {qkv.rows() * heads.queries, kTile}, problem.partials, problem.splits,
             problem.size, out);
  }

  void copy(std::span<const TokenCopy> arrays, const Tensor& sources, const Tensor& targets) const override {
    std::array<TokenCopy, TokenCopy::kMostArrays> all{};
    std::copy(arrays.begin(), arrays.end(), all.begin());
    const int64_t each = sources.defined() ? targets.elements() : 1;
    launch(copy_kernel, {targets.elements() / each * arrays[0].heads * std::ssize(arrays), kTile}, all,
           static_cast<int>(arrays.size()), sources.data<int32_t>(), targets.data<int32_t>(),
           static_cast<int>(each));
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(PagedAttentionKernels, PagedAttention)
