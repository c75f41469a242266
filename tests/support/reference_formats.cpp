#include "tests/support/reference_formats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <tuple>

namespace mantissa::test {
namespace {

// Cuts `x` into blocks of `height` × `width`, and calls `round_block(row, the block's amax)` on each block
// row.
Matrix by_blocks(const Matrix& x, int64_t height, int64_t width,
                 const std::function<void(std::span<double>, float)>& round_block) {
  Matrix rounded = x;
  for (int64_t top = 0; top < x.rows; top += height) {
    for (int64_t first = 0; first < x.columns; first += width) {
      std::vector<std::span<double>> rows;
      double amax = 0;
      for (int64_t row = top; row < std::min(top + height, x.rows); ++row) {
        rows.push_back(
            std::span(rounded.values).subspan(row * x.columns + first, std::min(width, x.columns - first)));
        amax = std::max(amax, largest_magnitude({rows.back().begin(), rows.back().end()}));
      }
      for (const std::span<double> row : rows) round_block(row, static_cast<float>(amax));
    }
  }
  return rounded;
}

// The MX conversion of OCP MX 1.0, section 6.3. The rules "ceil" and "nearest" may choose a larger scale.
Matrix microscaled(const Matrix& x, const ReferenceElement& element, const ReferenceOptions& options) {
  return by_blocks(x, options.height, options.width > 0 ? options.width : 32,
                   [&](std::span<double> block, float amax) {
                     if (amax == 0) return;
                     double exponent = std::ilogb(amax) - std::ilogb(element.max());
                     if (options.rule == "ceil") exponent = std::ceil(std::log2(amax / element.max()));
                     if (options.rule == "nearest" &&
                         std::ldexp(2, std::ilogb(amax)) - amax < amax - element.max() * std::exp2(exponent))
                       ++exponent;
                     const double scale = std::exp2(std::clamp(exponent, -127.0, 127.0));
                     for (double& value : block) value = element.round(value / scale) * scale;
                   });
}

// These scales are not powers of two, so scaling itself rounds. The reference therefore scales in FP32, as
// the published recipes do.
void scale_and_round(std::span<double> block, const ReferenceElement& element, float multiplier,
                     float scale) {
  for (double& value : block)
    value = static_cast<float>(element.round(static_cast<float>(value) * multiplier)) * scale;
}

Matrix grouped(const Matrix& x, const ReferenceElement& element, int64_t size, float top) {
  return by_blocks(x, 1, size, [&](std::span<double> block, float amax) {
    if (amax > 0) scale_and_round(block, element, 1 / (amax / top), amax / top);
  });
}

// Two-level scaling, as in NVFP4: an E4M3 scale for each block, and one FP32 scale for the tensor.
Matrix two_level(const Matrix& x, const ReferenceElement& element, float tensor_amax, int64_t height,
                 int64_t width) {
  const auto top = static_cast<float>(element.max());
  const float multiplier = 448 * top / tensor_amax;
  return by_blocks(x, height, width, [&](std::span<double> block, float amax) {
    const auto scale = static_cast<float>(ReferenceElement::named("e4m3").round(amax * (multiplier / top)));
    scale_and_round(block, element, scale == 0 ? 0 : 1 / (scale * (1 / multiplier)), scale);
    for (double& value : block) value = static_cast<float>(value) * (1 / multiplier);
  });
}

}  // namespace

const ReferenceElement& ReferenceElement::named(const std::string& name) {
  static std::map<std::string, ReferenceElement> made;
  if (!made.contains(name)) made.emplace(name, ReferenceElement(name));
  return made.at(name);
}

ReferenceElement::ReferenceElement(const std::string& name) {
  const std::map<std::string, std::tuple<int, int, double>> minifloats{
      {"tf32", {8, 10, 0x1.FFCp127}}, {"bf16", {8, 7, 0x1.FEp127}}, {"fp16", {5, 10, 65504}},
      {"e4m3", {4, 3, 448}},          {"e5m2", {5, 2, 57344}},      {"e3m2", {3, 2, 28}},
      {"e2m3", {2, 3, 7.5}},          {"e2m1", {2, 1, 6}}};
  if (minifloats.contains(name)) {
    const auto [exponent_bits, mantissa_bits, max] = minifloats.at(name);
    list_minifloat(exponent_bits, mantissa_bits, max);
    return;
  }
  if (name[0] == 'e') {  // any other minifloat has no special values
    const int exponent_bits = name[1] - '0', mantissa_bits = name[3] - '0';
    list_minifloat(exponent_bits, mantissa_bits,
                   std::ldexp(2 - std::ldexp(1, -mantissa_bits), 1 << (exponent_bits - 1)));
    return;
  }
  sign_and_magnitude_ = false;
  if (name == "nf4") {  // QLoRA, appendix E
    values_ = {-1.0,
               -0.6961928009986877,
               -0.5250730514526367,
               -0.39491748809814453,
               -0.28444138169288635,
               -0.18477343022823334,
               -0.09105003625154495,
               0.0,
               0.07958029955625534,
               0.16093020141124725,
               0.24611230194568634,
               0.33791524171829224,
               0.44070982933044434,
               0.5626170039176941,
               0.7229568362236023,
               1.0};
    return;
  }
  const int half = name == "mxint8" ? 0 : 1 << (name[3] - '1');
  const auto [lowest, highest, step] =
      name == "mxint8" ? std::tuple(-127, 127, 1.0 / 64) : std::tuple(-half, half - 1, 1.0);
  for (int code = lowest; code <= highest; ++code) values_.push_back(code * step);
  parity_ = -lowest % 2;
}

void ReferenceElement::list_minifloat(int exponent_bits, int mantissa_bits, double max) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  for (int code = 0; values_.empty() || values_.back() < max; ++code) {
    const int exponent = code / (1 << mantissa_bits);
    const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
    values_.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                    : std::ldexp(1 + fraction, exponent - bias));
  }
  ties_go_up_ = mantissa_bits == 0;
  if (exponent_bits + mantissa_bits >= 8) overflows_at_ = std::ldexp(1, bias + 1);
}

double ReferenceElement::round(double x) const {
  const double sign = sign_and_magnitude_ ? std::copysign(1, x) : 1;
  x *= sign;
  const auto above = std::ranges::lower_bound(values_, x);
  if (above == values_.begin()) return sign * *above;
  if (above == values_.end())
    return sign * (overflows_at_ > 0 && x >= (max() + overflows_at_) / 2 ? INFINITY : max());
  const double middle = (above[-1] + *above) / 2;
  const bool above_is_even = ties_go_up_ ? above[-1] != 0 : (above - values_.begin() + parity_) % 2 == 0;
  return sign * (x > middle || (x == middle && above_is_even) ? *above : above[-1]);
}

Matrix Matrix::transposed() const {
  Matrix turned{columns, rows, {}};
  for (int64_t i = 0; i < rows * columns; ++i) turned.values.push_back(at(i % rows, i / rows));
  return turned;
}

Matrix dot_rows(const Matrix& a, const Matrix& b) {
  Matrix product{a.rows, b.rows, Doubles(a.rows * b.rows)};
  for (int64_t i = 0; i < a.rows * b.rows; ++i) {
    const double* left = &a.values[i / b.rows * a.columns];
    const double* right = &b.values[i % b.rows * a.columns];
    double sum = 0;
    for (int64_t k = 0; k < a.columns; ++k) sum += left[k] * right[k];
    product.values[i] = sum;
  }
  return product;
}

Matrix reference_rotation(const Matrix& x, int size, std::string_view signs) {
  Matrix rotated = x;
  for (int64_t i = 0; i < x.rows * x.columns; ++i) {
    const auto place = static_cast<unsigned>(i % x.columns % size);
    if (i % x.columns - place + size > x.columns) continue;
    double sum = 0;
    for (unsigned k = 0; k < static_cast<unsigned>(size); ++k)
      sum += x.values[i - place + k] * (signs[k % signs.size()] == '-' ? -1 : 1) *
             (std::popcount(k & place) % 2 == 1 ? -1 : 1);
    rotated.values[i] = sum / std::sqrt(size);
  }
  return rotated;
}

Matrix reference_asymmetric(const Matrix& x, int bits, int64_t group) {
  const float steps = std::exp2(static_cast<float>(bits)) - 1, lowest = -(steps + 1) / 2;
  return by_blocks(x, 1, group, [&](std::span<double> block, float amax) {
    if (amax == 0) return;
    const auto low = static_cast<float>(std::min(std::ranges::min(block), 0.0));
    const auto high = static_cast<float>(std::max(std::ranges::max(block), 0.0));
    const float scale = high / steps - low / steps, zero = std::nearbyint(lowest - low / scale);
    for (double& value : block)
      value = (std::clamp(std::nearbyint(static_cast<float>(value) * (1 / scale) + zero), lowest,
                          lowest + steps) -
               zero) *
              scale;
  });
}

namespace {

// NVFP4 in which each block takes the best of several scales, and the first of equally good ones.
Matrix best_of_scales(const Matrix& x, float amax, bool searches) {
  const ReferenceElement &element = ReferenceElement::named("e2m1"), &e4m3 = ReferenceElement::named("e4m3");
  const float multiplier = 6 * 256 / amax, whole = 1 / multiplier;
  return by_blocks(x, 1, 16, [&](std::span<double> block, float largest) {
    Doubles scales{e4m3.round(largest * (multiplier / 6))};
    if (!searches) scales.push_back(e4m3.round(largest * (multiplier / 4)));
    const int64_t plain = std::ranges::find(e4m3.values(), scales[0]) - e4m3.values().begin();
    for (const int step : {-1, 1, 4, 5, 6}) {
      if (searches) scales.push_back(e4m3.values()[std::clamp<int64_t>(plain + step, 0, 126)]);
    }
    const auto steps = [&](double value, double scale) {
      return scale == 0 ? 0
                        : scale * element.round(static_cast<float>(value) *
                                                (1 / (static_cast<float>(scale) * whole)));
    };
    // BF16 values often make two errors equal but for rounding, so these are summed in FP32, as the library's
    // are.
    const double best = std::ranges::min(scales, {}, [&](double scale) {
      float sum = 0;
      for (const double value : block) {
        const auto error = static_cast<float>(static_cast<float>(value) * multiplier - steps(value, scale));
        sum = std::fma(error, error, sum);
      }
      return sum;
    });
    for (double& value : block) value = steps(value, best) * whole;
  });
}

}  // namespace

Matrix reference_cast(const Matrix& x, const std::string& format, const ReferenceOptions& options) {
  const auto amax = static_cast<float>(options.amax > 0 ? options.amax : largest_magnitude(x.values));
  if (format == "fp32") return x;
  if (options.rule == "four-over-six" || options.rule == "search")
    return best_of_scales(x, amax, options.rule == "search");
  if (format == "nvfp4") return two_level(x, ReferenceElement::named("e2m1"), amax, options.height, 16);
  if (format == "nf4-dq") return two_level(x, ReferenceElement::named("nf4"), amax, 1, 64);
  if (format == "int8-asymmetric") return reference_asymmetric(x, 8, x.columns);
  if (format == "mxfp4") return microscaled(x, ReferenceElement::named("e2m1"), options);
  if (format.starts_with("mx")) {
    return microscaled(x, ReferenceElement::named(format == "mxint8" ? format : format.substr(6)), options);
  }
  if (format == "int8") return grouped(x, ReferenceElement::named(format), x.columns, 127.5);
  if (format == "int4") return grouped(x, ReferenceElement::named(format), 128, 7.5);
  if (format == "nf4") return grouped(x, ReferenceElement::named(format), 64, 1);
  const bool scaled = format.starts_with("fp8");
  const std::string element_name = !scaled ? format : format == "fp8" ? "e4m3" : "e5m2";
  const ReferenceElement& element = ReferenceElement::named(element_name);
  const float multiplier = scaled ? static_cast<float>(element.max()) / amax : 1;
  Matrix rounded = x;
  scale_and_round(rounded.values, element, multiplier, 1 / multiplier);
  return rounded;
}

double largest_magnitude(const Doubles& values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

}  // namespace mantissa::test
