#pragma once

#include <cmath>
#include <cstdint>

namespace mantissa {

// What rounding did to some values. Those that were not finite are only counted.
struct RoundingError {
  int64_t elements = 0;
  int64_t non_finite = 0;
  int64_t underflowed = 0;  // not zero before, and zero after
  int64_t clipped = 0;      // beyond the range that their scale gives
  double signal = 0;        // sums of squares
  double noise = 0;

  double sqnr_db() const { return noise == 0 ? INFINITY : 10 * std::log10(signal / noise); }
  double share(int64_t count) const {
    return elements == 0 ? 0 : static_cast<double>(count) / static_cast<double>(elements);
  }

  RoundingError& operator+=(const RoundingError& more) {
    return *this = {elements + more.elements, non_finite + more.non_finite, underflowed + more.underflowed,
                    clipped + more.clipped,   signal + more.signal,         noise + more.noise};
  }
};

}  // namespace mantissa
