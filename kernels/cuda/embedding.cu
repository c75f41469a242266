#include "kernels/embedding.h"

#include "kernels/cuda/combine.h"

namespace mantissa::cuda {
namespace {

struct Ids {
  Ids(const Tensor& ids, const Tensor& table)
      : values(ids.data<int32_t>()),
        vocabulary(static_cast<int32_t>(smaller<int64_t>(table.rows(), INT_MAX))) {}

  __device__ bool is_valid(int32_t id) const { return id >= 0 && id < vocabulary; }

  const int32_t* values;
  int32_t vocabulary;
  StrayIndex* stray = stray_index();
};

__global__ void embed_kernel(MatrixGrid grid, Values table, Ids ids, Values out) {
  const auto [token, column, count] = grid.place();
  if (count == 0) return;
  const int32_t id = ids.values[token];
  Pack row = pack_of([](int) { return float_of(kNanBits); });
  if (ids.is_valid(id)) {
    row = table.load(id * grid.columns + column, count);
  } else if (column == 0) {
    report(ids.stray, {StrayIndex::Kind::id, id, static_cast<int32_t>(token), ids.vocabulary});
  }
  out.store(token * grid.columns + column, count, row);
}

__global__ void copy_rows_kernel(const uint8_t* table, int64_t bytes, Ids ids, uint8_t* out) {
  const int32_t id = ids.values[blockIdx.x];
  if (!ids.is_valid(id) && threadIdx.x == 0)
    report(ids.stray, {StrayIndex::Kind::id, id, static_cast<int32_t>(blockIdx.x), ids.vocabulary});
  for (int64_t at = threadIdx.x; at < bytes; at += kThreads)
    out[blockIdx.x * bytes + at] = ids.is_valid(id) ? table[id * bytes + at] : 0;
}

// The first and last token at which an id occurs. The first is stored with its bits inverted, so that both
// can start at zero and be found with an atomic maximum.
struct Span {
  uint32_t inverted_first, last;
};

__global__ void find_spans_kernel(Ids ids, int64_t tokens, bool skips_negative_ids, Span* spans) {
  const int64_t token = thread_number();
  if (token >= tokens) return;
  const int32_t id = ids.values[token];
  if (id < 0 && skips_negative_ids) return;
  if (!ids.is_valid(id))
    return report(ids.stray, {StrayIndex::Kind::id, id, static_cast<int32_t>(token), ids.vocabulary});
  raise_to(&spans[id].inverted_first, ~static_cast<uint32_t>(token));
  raise_to(&spans[id].last, static_cast<uint32_t>(token));
}

// The warp at an id's first token sums all of that id's gradient rows, in token order. This needs neither a
// sort nor atomic additions.
__global__ void embed_backward_kernel(MatrixGrid grid, Values gradient, Ids ids, const Span* spans,
                                      Values table) {
  constexpr int kAtOnce = 4;  // loads in flight, since a common id has thousands of rows
  const Place place = grid.place();
  if (place.row >= grid.rows) return;
  const int32_t id = ids.values[place.row];
  if (!ids.is_valid(id) || ~spans[id].inverted_first != place.row) return;

  const int64_t last = spans[id].last;
  Pack total = table.load(id * grid.columns + place.column, place.count);
  const auto add_rows = [&](int64_t first, uint32_t matches) {
    while (matches != 0) {
      std::array<Stored, kAtOnce> rows;
      const int found = __popc(matches);
      unrolled<kAtOnce>([&](int r) {
        const int64_t token = first + __ffs(static_cast<int>(matches)) - 1;
        rows[r] = gradient.fetch(token * grid.columns + place.column, r < found ? place.count : 0);
        matches &= matches - 1;
      });
      unrolled<kAtOnce>([&](int r) {
        const Pack row = gradient.decode(rows[r]);
        if (r < found) unrolled([&](int i) { total[i] += row[i]; });
      });
    }
  };
  for (int64_t first = place.row; first <= last; first += kAtOnce * kWarp) {
    uint32_t mine = 0;
    unrolled<kAtOnce>([&](int group) {
      const int64_t token = first + group * kWarp + lane();
      mine |= (token <= last && ids.values[token] == id ? 1U : 0U) << group;
    });
    for (int group = 0; group < kAtOnce; ++group) {
      add_rows(first + group * kWarp, __ballot_sync(kAllLanes, static_cast<int>(mine >> group & 1)));
    }
  }
  table.store(id * grid.columns + place.column, place.count, total);
}

// Whether the id at `place` names a row. One beyond the table is reported.
__device__ bool names_a_row(const Ids& ids, int64_t place) {
  const int32_t id = ids.values[place];
  if (id >= ids.vocabulary)
    report(ids.stray, {StrayIndex::Kind::id, id, static_cast<int32_t>(place), ids.vocabulary});
  return ids.is_valid(id);
}

__global__ void sum_rows_kernel(MatrixGrid grid, Values table, Ids ids, int64_t terms, const float* weights,
                                Values out) {
  const Place place = grid.place();
  if (place.count == 0) return;
  Pack total{};
  for (int64_t term = place.row * terms; term < (place.row + 1) * terms; ++term) {
    if (!names_a_row(ids, term)) continue;
    const Pack row = table.load(ids.values[term] * grid.columns + place.column, place.count);
    const float weight = weights != nullptr ? weights[term] : 1;
    unrolled([&](int i) { total[i] += row[i] * weight; });
  }
  out.store(place.row * grid.columns + place.column, place.count, total);
}

// One warp for each id.
__global__ void dot_rows_kernel(Values table, Ids ids, int64_t count, int64_t terms, int64_t width,
                                Values gradient, float* out) {
  const int64_t term = thread_number() / kWarp;
  if (term >= count) return;
  const int64_t end = names_a_row(ids, term) ? width : 0;
  float total = 0;
  for (int64_t column = int64_t{lane()} * kPack; column < end; column += int64_t{kWarp} * kPack) {
    const Pack a = table.load(ids.values[term] * width + column, count_from(column, width));
    const Pack b = gradient.load(term / terms * width + column, count_from(column, width));
    total += sum_of(pack_of([&](int i) { return a[i] * b[i]; }));
  }
  total = across_lanes(total, Add());
  if (lane() == 0) out[term] = total;
}

class Embedding final : public kernels::EmbeddingKernels {
 public:
  void forward(const Tensor& table, const Tensor& ids, const Tensor& out) const override {
    const MatrixGrid grid(ids.elements(), table.columns());
    launch(embed_kernel, grid, grid, table, Ids(ids, table), out);
  }

  void copy_rows(const Tensor& table, const Tensor& ids, const Tensor& out) const override {
    launch(copy_rows_kernel, {ids.elements()}, table.data<uint8_t>(), table.bytes() / table.rows(),
           Ids(ids, table), out.data<uint8_t>());
  }

  void backward(const Tensor& gradient, const Tensor& ids, const Tensor& table_gradient,
                bool skips_negative_ids) const override {
    if (ids.elements() > INT_MAX)
      throw Error(with_settings("embedding: a GPU takes up to 2^31 ids at once; lower `micro_batch`"));
    const Tensor spans = Tensor::zeros({table_gradient.rows(), 2}, DType::int32, Device::cuda);
    launch(find_spans_kernel, {ceil_div(ids.elements(), kThreads)}, Ids(ids, table_gradient), ids.elements(),
           skips_negative_ids, spans.data<Span>());
    const MatrixGrid grid(ids.elements(), table_gradient.columns());
    launch(embed_backward_kernel, grid, grid, gradient, Ids(ids, table_gradient), spans.data<Span>(),
           table_gradient);
  }

  void sum_rows(const Tensor& table, const Tensor& ids, const Tensor& weights,
                const Tensor& out) const override {
    const MatrixGrid grid(out.rows(), out.columns());
    launch(sum_rows_kernel, grid, grid, table, Ids(ids, table), ids.columns(), weights.data<float>(), out);
  }

  void dot_rows(const Tensor& table, const Tensor& ids, const Tensor& gradient,
                const Tensor& out) const override {
    launch(dot_rows_kernel, {ceil_div(ids.elements() * kWarp, kThreads)}, table, Ids(ids, table),
           ids.elements(), ids.columns(), table.columns(), gradient, out.data<float>());
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(EmbeddingKernels, Embedding)
