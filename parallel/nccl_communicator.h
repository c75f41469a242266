#pragma once

#include <memory>

#include "core/communicator.h"

namespace mantissa {

// The same ranks as `host`, for tensors on their GPUs. While it or a part of it lives, waits for the GPU have
// the job's time-out.
std::shared_ptr<const Communicator> nccl_world(const std::shared_ptr<const Communicator>& host);

}  // namespace mantissa
