#pragma once

#include <array>
#include <map>
#include <string>

#include "inference/engine.h"

namespace mantissa::server {

struct Histogram {
  static constexpr std::array kBounds{0.01, 0.025, 0.05, 0.1,  0.25, 0.5,  1.0,
                                      2.5,  5.0,   10.0, 30.0, 60.0, 300.0};

  void add(double seconds);

  std::array<int64_t, kBounds.size()> at_most{};
  int64_t count = 0;
  double sum = 0;
};

struct Metrics {
  // In Prometheus's text format.
  std::string text() const;

  InferenceStats engine;
  Histogram first_token_seconds, request_seconds;
  std::map<int, int64_t> refused;  // by status
  int64_t disconnects = 0;
};

}  // namespace mantissa::server
