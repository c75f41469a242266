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

__global__ void find_spans_kernel(Ids ids, int64_t tokens, Span* spans) {
  const int64_t token = thread_number();
  if (token >= tokens) return;
  const int32_t id = ids.values[token];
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

  void backward(const Tensor& gradient, const Tensor& ids, const Tensor& table_gradient) const override {
    if (ids.elements() > INT_MAX)
      throw Error(with_settings("embedding: a GPU takes up to 2^31 ids at once; lower `micro_batch`"));
    const Tensor spans = Tensor::zeros({table_gradient.rows(), 2}, DType::int32, Device::cuda);
    launch(find_spans_kernel, {ceil_div(ids.elements(), kThreads)}, Ids(ids, table_gradient), ids.elements(),
           spans.data<Span>());
    const MatrixGrid grid(ids.elements(), table_gradient.columns());
    launch(embed_backward_kernel, grid, grid, gradient, Ids(ids, table_gradient), spans.data<Span>(),
           table_gradient);
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(EmbeddingKernels, Embedding)
