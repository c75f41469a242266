#pragma once

#include <memory>

#include "core/communicator.h"

namespace mantissa {

// The same ranks as `host`, which must outlive it, for tensors on their GPUs. While it lives, a wait for the
// GPU that lasts `timeout_seconds` is an error.
std::shared_ptr<const Communicator> nccl_world(const Communicator& host, double timeout_seconds);

}  // namespace mantissa
