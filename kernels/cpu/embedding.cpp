#include "kernels/embedding.h"

#include "core/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/embedding.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

std::span<const int32_t> checked_ids(const Tensor& ids, int64_t vocabulary, bool allows_negative = false) {
  const std::span<const int32_t> values = ids.ints();
  for (size_t index = 0; index < values.size(); ++index) {
    require((values[index] >= 0 || allows_negative) && values[index] < vocabulary,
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
  void backward(const Tensor& gradient, const Tensor& ids, const Tensor& table_gradient,
                bool skips_negative_ids) const override {
    const auto rows = checked_ids(ids, table_gradient.rows(), skips_negative_ids);
    const int64_t width = table_gradient.columns();
    parallel_ranges(width, 64, [&](int64_t first, int64_t last) {
      for (int64_t token = 0; token < std::ssize(rows); ++token) {
        if (rows[token] < 0) continue;
        const Values from = Values(gradient) + (token * width + first);
        const Values to = Values(table_gradient) + (rows[token] * width + first);
        for_lanes(last - first, [&](int64_t i, auto count)
                                    MANTISSA_INLINE { to.store(i, to.load(i) + from.load(i), count); });
      }
    });
  }

  void sum_rows(const Tensor& table, const Tensor& ids, const Tensor& weights,
                const Tensor& out) const override {
    const auto rows = checked_ids(ids, table.rows(), true);
    const int64_t width = table.columns(), terms = ids.columns();
    const float* factors = weights.data<float>();
    parallel_ranges(out.rows(), rows_per_task(width * terms), [&](int64_t first, int64_t last) {
      Values(table).with_known_dtype([&](const Values from) MANTISSA_INLINE {
        for (int64_t row = first; row < last; ++row) {
          const Values to = Values(out) + row * width;
          for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
            Floats total = hn::Zero(kFloats);
            for (int64_t term = row * terms; term < (row + 1) * terms; ++term) {
              if (rows[term] < 0) continue;
              total = total + from.load(rows[term] * width + i, count) *
                                  hn::Set(kFloats, factors != nullptr ? factors[term] : 1);
            }
            to.store(i, total, count);
          });
        }
      });
    });
  }

  void dot_rows(const Tensor& table, const Tensor& ids, const Tensor& gradient,
                const Tensor& out) const override {
    const auto rows = checked_ids(ids, table.rows(), true);
    const int64_t width = table.columns(), terms = ids.columns();
    parallel_ranges(std::ssize(rows), rows_per_task(width), [&](int64_t first, int64_t last) {
      for (int64_t term = first; term < last; ++term) {
        Floats total = hn::Zero(kFloats);
        if (rows[term] >= 0) {
          const Values a = Values(table) + rows[term] * width, b = Values(gradient) + term / terms * width;
          for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
            total = hn::MulAdd(a.load(i, count), b.load(i, count), total);
          });
        }
        out.data<float>()[term] = sum_of(total);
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
