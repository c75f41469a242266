#pragma once

#include <functional>
#include <utility>

#include "core/communicator.h"

namespace mantissa {

struct Request {
  // In rising priority. A sum waits until nobody needs weights, so that ranks which are out of step still
  // share it.
  enum class Kind : uint8_t { rest, last_sum, sum, codes, working, masters, frozen };

  Kind kind;
  size_t unit = 0;

  bool operator==(const Request&) const = default;
};

// The ranks of a shard group need not ask for the same collectives: they may have different numbers of
// passes, or none, and a model may use a layer for some samples only. So before each collective the hosts
// agree on the most urgent request, and ranks that did not make it serve it. The outcome depends on no
// timing.
class Turns {
 public:
  Turns(const Communicator& ranks, std::function<void(Request)> serve)
      : ranks_(ranks), serve_(std::move(serve)) {}

  // Serves the others until it is this request's turn. The caller must then make the collective.
  void await(Request request) const {
    constexpr int kUnitBits = 40;
    const int64_t own = static_cast<int64_t>(request.kind) << kUnitBits | static_cast<int64_t>(request.unit);
    for (int64_t first = ranks_.largest(own); first != own; first = ranks_.largest(own)) {
      serve_({static_cast<Request::Kind>(first >> kUnitBits),
              static_cast<size_t>(first % (int64_t{1} << kUnitBits))});
    }
  }

  // Serves the others until all have come here.
  void rest() const { await({Request::Kind::rest}); }

 private:
  const Communicator& ranks_;
  std::function<void(Request)> serve_;
};

}  // namespace mantissa
