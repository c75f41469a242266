#include "nn/paged_cache.h"

#include <bit>
#include <cstring>

#include "autograd/linear_op.h"
#include "core/named_table.h"
#include "kernels/quantize.h"

namespace mantissa {
namespace {

using kernels::kKiviGroup;
using kernels::PagedRow;
using kernels::TokenArray;
using kernels::TokenCopy;

CacheFormat kivi(int bits) {
  return {QuantSpec{.element = integer(bits, -(1 << (bits - 1))),
                    .block = {1, kKiviGroup},
                    .block_scale = BlockScale::fp32,
                    .zero_point = ZeroPoint::real},
          true};
}

// Keys and values lie well inside E4M3's range, so their tensor scale is 1. Zero points, and their scales,
// are kept in FP16.
QuantizedTensor pool_of(const QuantSpec& spec, int64_t rows, int64_t columns, Device device) {
  QuantizedTensor pool = QuantizedTensor::empty(spec, rows, columns, device);
  if (pool.tensor_scale.defined()) kernels::fill(pool.tensor_scale, 1);
  if (!pool.zero_points.defined()) return pool;
  pool.block_scales = Tensor::empty(pool.block_scales.shape(), DType::fp16, device);
  pool.zero_points = Tensor::empty(pool.block_scales.shape(), DType::fp16, device);
  return pool;
}

void pack_into(const QuantizedTensor& pool, int64_t first, const Tensor& rows) {
  const QuantizedTensor fresh = kernels::quantize(rows, pool.spec), place = pool.slice(first, fresh.rows);
  for (const auto part :
       {&QuantizedTensor::codes, &QuantizedTensor::block_scales, &QuantizedTensor::zero_points})
    (place.*part).copy_from(kernels::converted(fresh.*part, (place.*part).dtype()));
}

// `rows` has one row for each block, head and slot.
TokenArray array_of(const Tensor& rows, int64_t heads, int32_t slots, bool transposed) {
  const int64_t unit = size_of(rows.dtype()), row = rows.columns() * unit;
  return {rows.data(),
          slots,
          heads * slots * row,
          slots * row,
          transposed ? unit : row,
          transposed ? slots * unit : unit};
}

// The copies that write the pages, where `source(is_keys, array)` says what each reads.
template <class Source>
std::vector<TokenCopy> copies_to(const kernels::Pages& pages, int64_t heads, int32_t slots,
                                 const Source& source) {
  std::vector<TokenCopy> copies;
  for (const bool is_keys : {true, false}) {
    for (const auto part : {&QuantizedTensor::codes, &QuantizedTensor::block_scales}) {
      const Tensor& rows = (is_keys ? pages.keys : pages.values).*part;
      if (!rows.defined()) continue;
      const TokenArray to = array_of(rows, heads, slots, is_keys);
      copies.push_back({source(is_keys, part, to), to, static_cast<int32_t>(heads),
                        static_cast<int32_t>(rows.columns()), static_cast<int32_t>(size_of(rows.dtype()))});
    }
  }
  return copies;
}

int32_t recent_place(int32_t seat, int32_t slot) {
  return PagedRow{.seat = seat}.recent_block(slot) * kKiviGroup + slot % kKiviGroup;
}

Tensor on_device(const std::vector<int32_t>& values, Device device) {
  return Tensor::from_ints({std::ssize(values)}, values).to(device);
}

}  // namespace

int64_t CacheFormat::token_bytes(const Heads& heads, DType activations) const {
  const QuantSpec own = spec.value_or(QuantSpec{.element = element_of(activations)});
  const auto bytes = [&](int64_t rows) { return pool_of(own, rows, heads.size, Device::cpu).bytes(); };
  return 2 * heads.keys * (bytes(2) - bytes(1));
}

const CacheFormat& cache_format_named(std::string_view name) {
  static const auto kFormats = std::to_array<Named<CacheFormat>>({{"auto", {}},
                                                                  {"bf16", {format_named("bf16")}},
                                                                  {"fp16", {format_named("fp16")}},
                                                                  {"fp8", {format_named("e4m3")}},
                                                                  {"int8", {format_named("int8")}},
                                                                  {"fp4", {format_named("nvfp4")}},
                                                                  {"kivi4", kivi(4)},
                                                                  {"kivi2", kivi(2)}});
  return row_named(kFormats, name, "`kv_cache`").value;
}

void PagedPass::begin_sequence(std::span<const int32_t> blocks, int32_t block_tokens, int32_t seat) {
  sequence_ = {.table = static_cast<int32_t>(tables_.size()), .seat = seat};
  const int32_t parts = block_tokens / format_.block_tokens();
  for (const int32_t block : blocks) {
    for (int32_t part = 0; part < parts; ++part) tables_.push_back(block * parts + part);
  }
}

void PagedPass::add(int32_t trunk, uint64_t branch, int32_t first) {
  const PagedRow& row = rows_.emplace_back(PagedRow{branch, trunk, first, sequence_.table, sequence_.seat});
  const int32_t slot = row.slot_at(row.position()), size = format_.block_tokens();
  places_.push_back(format_.is_kivi ? recent_place(row.seat, slot)
                                    : block_of(row, slot) * size + slot % size);
}

void PagedPass::seal(Device device) {
  const Tensor words = Tensor::empty({std::ssize(rows_), PagedRow::kWords}, DType::int32);
  std::memcpy(words.data(), rows_.data(), words.bytes());
  row_words = words.to(device);
  // A size that seldom changes lets a GPU keep its captured step.
  tables_.resize(std::bit_ceil(std::max<size_t>(tables_.size(), 16)));
  tables = on_device(tables_, device);
  places = on_device(places_, device);
}

void LayerPages::allocate(const Heads& heads, DType dtype, Device device) {
  heads_ = heads;
  const QuantSpec spec = format_.spec.value_or(QuantSpec{.element = element_of(dtype)});
  const int64_t pages = blocks_ * heads.keys, slots = format_.block_tokens();
  pages_.values = pool_of(spec, pages * slots, heads.size, device);
  pages_.keys = format_.is_kivi ? pool_of(spec, pages * heads.size, slots, device)
                                : pool_of(spec, pages * slots, heads.size, device);
  if (!format_.is_kivi) return;
  for (QuantizedTensor* side : {&recent_.keys, &recent_.values})
    *side = pool_of(format_named("fp16"), 2 * seats_ * heads.keys * slots, heads.size, device);
}

Tensor LayerPages::attend(const Tensor& qkv, const Heads& heads, const AttentionOptions& options,
                          const PagedPass& pass) {
  const kernels::AttentionSpec plain = attention_spec(heads, options);
  kernels::check_attention(qkv, plain);
  require(options.causal && !options.key_mask.defined() && !options.document_starts.defined(),
          "attention through a cache is causal, and takes neither a key mask nor document starts");
  if (!pages_.keys.defined()) allocate(heads, qkv.dtype(), qkv.device());
  kernels::PagedSpec spec{heads, plain.score_scale(), options.window, {}, pass.tables, pages_, recent_};
  const std::vector<PagedRow>& rows = pass.rows();
  const int64_t count = std::ssize(rows);
  const Shape shape = qkv.shape().with(-1, heads.query_columns());
  const auto begins_group = [&](int64_t row) {
    return format_.is_kivi && rows[row].position() % kKiviGroup == 0;
  };
  Tensor out;
  // With KIVI, a sequence's group must have attended before the next one overwrites the recent blocks.
  for (int64_t first = 0, end = 0; first < count; first = end) {
    do {
      if (begins_group(end)) pack_group(pass, rows[end]);
      ++end;
    } while (end < count && (!begins_group(end) || rows[end].table != rows[end - 1].table));
    const Tensor own = qkv.matrix().slice(first, end - first);
    store(own, pass.places.slice(first, end - first));
    spec.rows = pass.row_words.slice(first, end - first);
    const Tensor attended = kernels::paged_attention(own, spec);
    if (end - first == count) return attended.reshape(shape);
    if (first == 0) out = Tensor::empty(shape, qkv.dtype(), qkv.device());
    out.matrix().slice(first, end - first).copy_from(attended);
  }
  return out;
}

// Rounding the queries too costs less than cutting them off.
void LayerPages::store(const Tensor& qkv, const Tensor& places) const {
  const int64_t all = heads_.queries + 2 * heads_.keys;
  const QuantizedTensor fresh =
      kernels::quantize(qkv.reshape({qkv.rows() * all, heads_.size}), newest().keys.spec,
                        {.multiplier = newest().keys.tensor_scale});
  const auto source = [&](bool is_keys, auto part, const TokenArray& /*to*/) {
    TokenArray from = array_of(fresh.*part, all, 1, false);
    from.data += (heads_.queries + (is_keys ? 0 : heads_.keys)) * from.head_stride;
    return from;
  };
  kernels::copy_tokens(copies_to(newest(), heads_.keys, format_.block_tokens(), source), {}, places);
}

// `row` begins a group, so the group before it has all its keys, and the one before that is done with its
// values.
void LayerPages::pack_group(const PagedPass& pass, const PagedRow& row) const {
  for (const bool is_keys : {true, false}) {
    const int32_t slot = row.packed_slots(is_keys) - kKiviGroup;
    if (slot < 0) continue;
    const int64_t lines = heads_.keys * kKiviGroup;
    Tensor group =
        (is_keys ? recent_.keys : recent_.values).codes.slice(row.recent_block(slot) * lines, lines);
    if (is_keys) group = group.reshape({heads_.key_columns(), kKiviGroup});
    pack_into(is_keys ? pages_.keys : pages_.values, pass.block_of(row, slot) * group.rows(), group);
  }
}

void LayerPages::copy(const Tensor& sources, const Tensor& targets) const {
  const auto same = [](bool /*is_keys*/, auto /*part*/, const TokenArray& to) { return to; };
  kernels::copy_tokens(copies_to(newest(), heads_.keys, format_.block_tokens(), same), sources, targets);
}

int64_t LayerPages::bytes_of(int64_t tokens) const {
  if (tokens == 0) return 0;
  if (!format_.is_kivi) return 2 * pages_.values.slice(0, tokens * heads_.keys).bytes();
  const PagedRow last{.trunk = static_cast<int32_t>(tokens)};
  const int64_t keys = last.packed_slots(true), values = std::max(last.packed_slots(false), 0);
  return pages_.keys.slice(0, keys / kKiviGroup * heads_.key_columns()).bytes() +
         pages_.values.slice(0, values * heads_.keys).bytes() +
         (2 * tokens - keys - values) * heads_.key_columns() * size_of(DType::fp16);
}

LayerCache& PagedCache::layer(size_t index, const PagedPass& pass) {
  while (layers_.size() <= index) layers_.emplace_back(LayerPages(format_, blocks_, seats_));
  layers_[index].pass = &pass;
  return layers_[index];
}

void PagedCache::copy(std::span<const std::pair<Slot, Slot>> pairs, int32_t block_tokens, Device device) {
  if (pairs.empty()) return;
  const auto place = [&](const Slot& at) {
    return format_.is_kivi ? recent_place(at.seat, at.slot)
                           : at.blocks[at.slot / block_tokens] * block_tokens + at.slot % block_tokens;
  };
  std::vector<int32_t> from, to;
  for (const auto& [source, target] : pairs) {
    from.push_back(place(source));
    to.push_back(place(target));
  }
  const Tensor sources = on_device(from, device), targets = on_device(to, device);
  for (const Layer& layer : layers_) layer.pages.copy(sources, targets);
}

}  // namespace mantissa
