#include "core/quant_spec.h"

#include <algorithm>
#include <functional>

#include "core/named_table.h"

namespace mantissa {
namespace {

using Kind = ElementFormat::Kind;

constexpr auto kScaleRules = std::to_array<Named<ScaleRule>>({{"floor", ScaleRule::floor},
                                                              {"ceil", ScaleRule::ceil},
                                                              {"nearest", ScaleRule::nearest},
                                                              {"four-over-six", ScaleRule::four_over_six},
                                                              {"search", ScaleRule::search},
                                                              {"ms-eden", ScaleRule::ms_eden},
                                                              {"plain", ScaleRule::floor}});

void validate_element(const ElementFormat& element) {
  if (!element.packed()) {
    const bool narrowed_fp32 = element == minifloat(8, element.mantissa_bits, ElementFormat::Specials::ieee);
    require((narrowed_fp32 && element.mantissa_bits >= 7 && element.mantissa_bits <= 23) ||
                element == element_of(DType::fp16),
            "an element above 8 bits is fp16, or fp32 with 7 to 23 mantissa bits");
    return;
  }
  require(
      element.width() >= 2 && element.bits % 2 == 0 && (element.spare_bits == 0 || element.spare_bits == 1),
      "a packed element has 2 to 8 bits, not {}", element.width());
  if (element.kind == Kind::minifloat) {
    require(element.exponent_bits >= 1 && element.mantissa_bits >= 0 &&
                element.width() == 1 + element.exponent_bits + element.mantissa_bits,
            "a minifloat is a sign, at least 1 exponent bit and its mantissa bits");
    require(element.specials == ElementFormat::Specials::none ||
                (element.exponent_bits >= 2 && element.mantissa_bits >= 1),
            "a minifloat with NaN needs at least 2 exponent bits and 1 mantissa bit");
  } else if (element.kind == Kind::integer) {
    require(element.lowest < 0 && element.lowest >= -(1 << (element.width() - 1)),
            "{} is not a negative integer of {} bits", element.lowest, element.width());
  } else {
    require(element.bits == 4 &&
                std::ranges::adjacent_find(element.codebook, std::greater_equal{}) == element.codebook.end(),
            "a codebook has 16 ascending values");
  }
}

std::string describe(const ElementFormat& element) {
  for (const NamedFormat& format : known_formats()) {
    if (format.spec == QuantSpec{.element = element}) return std::string(format.name);
  }
  if (element.kind == Kind::minifloat)
    return fmt::format("e{}m{}", element.exponent_bits, element.mantissa_bits);
  return fmt::format(fmt::runtime(element.kind == Kind::integer ? "int{}" : "{}-bit codebook"),
                     element.width());
}

std::string describe(const BlockShape& block) {
  if (block == BlockShape{1, BlockShape::kWholeAxis}) return "row";
  if (block == BlockShape{BlockShape::kWholeAxis, 1}) return "column";
  return block.rows == 1 ? std::to_string(block.columns) : fmt::format("{}x{}", block.rows, block.columns);
}

}  // namespace

ScaleRule scale_rule_named(std::string_view name) {
  return row_named(kScaleRules, name, "`scale_rule`").value;
}
std::string_view name_of(ScaleRule rule) { return kScaleRules[static_cast<size_t>(rule)].name; }

QuantSpec QuantSpec::transposed() const {
  QuantSpec turned = *this;
  turned.block = {block.columns, block.rows};
  return turned;
}

QuantSpec QuantSpec::with_group_size(int64_t size) const {
  require(size >= 0 && size <= INT32_MAX, "`group_size` must be 0, for whole rows, or more, not {}", size);
  QuantSpec grouped = *this;
  if (block_scale == BlockScale::fp32) grouped.block = {1, size};
  return grouped;
}

double QuantSpec::bits_per_value(int64_t row_length) const {
  if (block_scale == BlockScale::none) return element.bits;
  const auto extent = [&](int64_t size) { return size == BlockShape::kWholeAxis ? row_length : size; };
  const double scale_bits =
      (block_scale == BlockScale::fp32 ? 32 : 8) + (zero_point != ZeroPoint::none ? 32 : 0);
  return element.bits + scale_bits / static_cast<double>(extent(block.rows) * extent(block.columns));
}

void QuantSpec::validate() const {
  validate_element(element);
  require(block.rows >= 0 && block.columns >= 0, "a block of {}x{} has a negative size", block.rows,
          block.columns);
  require(element.packed() || (block_scale == BlockScale::none && tensor_scale == TensorScale::none),
          "only elements of 8 bits or fewer take scales");
  require(block_scale != BlockScale::none || block == BlockShape{},
          "a format with blocks needs a block scale");
  require((block_scale == BlockScale::e4m3) ==
              (block_scale != BlockScale::none && tensor_scale != TensorScale::none),
          "E4M3 block scales need a tensor scale, and no other block scale takes one");
  // A GEMM applies tensor scales after it has multiplied the elements.
  require(tensor_scale == TensorScale::none || element.exponent_bits < 7,
          "products of e7m0 with a tensor scale would overflow FP32; give it block scales");
  require(
      zero_point == ZeroPoint::none || (element == integer(element.width(), -(1 << (element.width() - 1))) &&
                                        block_scale == BlockScale::fp32 && block.rows == 1),
      "a zero point needs integers with FP32 scales along the rows, such as int4 or int8");
  require(
      !is_fitted(scale_rule) || (block_scale == BlockScale::e4m3 && element == format_named("e2m1").element &&
                                 (block == BlockShape{1, 16} || block == BlockShape{16, 1})),
      "the scale rule {} is for NVFP4 in blocks of 16, and not for MX formats or 16x16 tiles; set the "
      "operand's format to nvfp4, or its block to 16",
      name_of(scale_rule));
  require(reach == 1 ||
              (reach > 0 && reach < 1 && block_scale == BlockScale::fp32 && zero_point == ZeroPoint::none),
          "a reach other than 1 is above 0 and below 1, and needs symmetric FP32 block scales");
}

std::string describe(const QuantSpec& spec) {
  std::string text = describe(spec.element);
  const std::string block = describe(spec.block);
  if (spec.block_scale == BlockScale::e8m0) {
    text += fmt::format(", e8m0 scale per {} ({})", block, name_of(spec.scale_rule));
  } else if (spec.block_scale != BlockScale::none) {
    text += fmt::format(", {} scale per {}", spec.block_scale == BlockScale::e4m3 ? "e4m3" : "fp32", block);
  }
  if (is_fitted(spec.scale_rule)) text += fmt::format(" ({})", name_of(spec.scale_rule));
  if (spec.zero_point != ZeroPoint::none) text += ", zero point";
  if (spec.reach != 1) text += fmt::format(", clipped at {:g}", spec.reach);
  if (spec.tensor_scale == TensorScale::current) text += ", scale per tensor";
  if (spec.tensor_scale == TensorScale::delayed) text += ", delayed scale per tensor";
  return text;
}

}  // namespace mantissa
