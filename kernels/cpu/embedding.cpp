#include "kernels/embedding.h"

#include "core/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/embedding.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

std::span<const int32_t> checked_ids(const Tensor& ids, int64_t vocabulary) {
  const std::span<const int32_t> values = ids.ints();
  for (size_t index = 0; index < values.size(); ++index) {
    require(values[index] >= 0 && values[index] < vocabulary,
            "embedding: id {} at index {} is outside the vocabulary of {}", values[index], index, vocabulary);
  }
  return values;
}

class Embedding final : public kernels::EmbeddingKernels {
 public:
  void forward(const Tensor& table, const Tensor& ids, const Tensor& out) const override {
    const auto rows = checked_ids(ids, table.rows());
    const int64_t width = table.columns();
    parallel_ranges(std::ssize(rows), rows_per_task(width), [&](int64_t first, int64_t last) {
      for (int64_t token = first; token < last; ++token) {
        const Values from = Values(table) + rows[token] * width;
        const Values to = Values(out) + token * width;
        for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE { to.store(i, from.load(i), count); });
      }
    });
  }

  void copy_rows(const Tensor& table, const Tensor& ids, const Tensor& out) const override {
    const int64_t bytes = table.bytes() / table.rows();
    for (std::byte* to = out.data(); const int32_t id : checked_ids(ids, table.rows()))
      to = std::copy_n(table.data() + id * bytes, bytes, to);
  }

  // Threads split the columns, not the tokens, because tokens with the same id add to the same row.
  void backward(const Tensor& gradient, const Tensor& ids, const Tensor& table_gradient) const override {
    const auto rows = checked_ids(ids, table_gradient.rows());
    const int64_t width = table_gradient.columns();
    parallel_ranges(width, 64, [&](int64_t first, int64_t last) {
      for (int64_t token = 0; token < std::ssize(rows); ++token) {
        const Values from = Values(gradient) + (token * width + first);
        const Values to = Values(table_gradient) + (rows[token] * width + first);
        for_lanes(last - first, [&](int64_t i, auto count)
                                    MANTISSA_INLINE { to.store(i, to.load(i) + from.load(i), count); });
      }
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(EmbeddingKernels, Embedding)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(EmbeddingKernels)
#endif
