#pragma once

#include <functional>
#include <optional>

namespace mantissa {

// What `recomputable` does, without the result.
void run_recomputable(const std::function<void()>& now, std::function<void()> again);

// Returns `stretch()`. In a layout that recomputes, its ops save nothing, and backward calls it again; no bit
// changes. So it must capture its `Var`s by value, and do the same both times.
template <class Function>
auto recomputable(const Function& stretch) {
  std::optional<decltype(stretch())> result;
  run_recomputable([&] { result.emplace(stretch()); }, stretch);
  return std::move(*result);
}

}  // namespace mantissa
