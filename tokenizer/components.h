#pragma once
// The parts of a tokenizer.json that may each be one component or a sequence of them.

#include "core/config_keys.h"

namespace mantissa {

struct Component {
  std::string type;
  ConfigKeys keys;
};

// The components under the key `role`. A Sequence, which has its parts under the key `list`, is flattened.
std::vector<Component> components_of(const Json& file, const char* role, const char* list);

// Null if `object` is no object, or lacks the key.
const Json& member(const Json& object, const std::string& key);

}  // namespace mantissa
