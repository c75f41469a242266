#pragma once

#include <functional>

namespace mantissa {

// Long work calls this now and then with the share that is done, from 0 to 1. It may be empty.
using Progress = std::function<void(double share)>;

}  // namespace mantissa
