#pragma once

#include <stdexcept>

namespace mantissa {

// The one exception type. Its message says what went wrong, where, and what to do about it.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace mantissa
