#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/element_format.h"

namespace mantissa {

// The elements of a matrix that share one scale.
struct BlockShape {
  static constexpr int64_t kWholeAxis = 0;

  int64_t rows = 1;
  int64_t columns = 1;

  bool operator==(const BlockShape&) const = default;
};

// How a block's scale is stored.
enum class BlockScale : uint8_t { none, e8m0, e4m3, fp32 };

// How an E8M0 scale is derived from the block's amax (its largest magnitude). `floor` is the OCP's rule, and
// may clip the amax. `ceil` is the smallest scale that does not clip it. `nearest` acts like `floor`, unless
// the scaled amax is nearer to the next power of two than to the largest element.
//
// The other rules fit an NVFP4 block's E4M3 scale to all its values. `four_over_six` maps the amax to 6 or to
// 4, whichever gives the smaller squared error (Cook and others, 2025). `search` does the same among six
// scales. `ms_eden` makes the block unbiased, provided that it was rotated with random signs (Panferov and
// others, Quartet II, 2026).
enum class ScaleRule : uint8_t { floor, ceil, nearest, four_over_six, search, ms_eden };

constexpr bool is_fitted(ScaleRule rule) { return rule >= ScaleRule::four_over_six; }

ScaleRule scale_rule_named(std::string_view name);
std::string_view name_of(ScaleRule rule);

// Whether the whole tensor has an FP32 scale, and whether that comes from its current amax or from the amax
// history of earlier steps.
enum class TensorScale : uint8_t { none, current, delayed };

// Asymmetric quantisation, in which a block's integers span its minimum to its maximum. A `whole` zero point
// is an integer, so zero stays exact. With a `real` zero point, the range need not contain zero.
enum class ZeroPoint : uint8_t { none, whole, real };

// A number format. A stored value is (element − zero point) × block scale × tensor scale.
struct QuantSpec {
  ElementFormat element = element_of(DType::fp32);
  BlockShape block{};
  BlockScale block_scale = BlockScale::none;
  ScaleRule scale_rule = ScaleRule::floor;
  TensorScale tensor_scale = TensorScale::none;
  ZeroPoint zero_point = ZeroPoint::none;
  float reach = 1;  // the share of a block's amax that a symmetric FP32 scale covers; the rest is clipped

  // The same format with its blocks running along the other axis.
  QuantSpec transposed() const;
  // The same format with `size` elements for each FP32 block scale, or a whole row if `size` is 0. A format
  // with any other kind of scale is returned unchanged.
  QuantSpec with_group_size(int64_t size) const;
  // The bits stored per value, including block scales and zero points. `row_length` gives the size of a block
  // that spans a whole axis.
  double bits_per_value(int64_t row_length) const;
  // Throws if the fields contradict each other or no kernel can store the element.
  void validate() const;

  bool operator==(const QuantSpec&) const = default;
};

struct NamedFormat {
  std::string_view name;
  QuantSpec spec;
};

std::span<const NamedFormat> known_formats();

// Returns the format called `name`, in any letter case. An unknown name throws, listing the known ones.
QuantSpec format_named(std::string_view name);

// The spec in words: "e2m1, e8m0 scale per 32 (floor)".
std::string describe(const QuantSpec& spec);

}  // namespace mantissa
