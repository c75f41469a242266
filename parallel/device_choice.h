#pragma once

#include <optional>

#include "core/communicator.h"

namespace mantissa {

// What `World::choose_device` does.
Device choose_device(const Communicator& ranks, std::optional<Device> wanted);

// The index among its own GPUs that this rank takes, if it has any. All ranks must call it.
std::optional<int> own_gpu(const Communicator& ranks);

}  // namespace mantissa
