#pragma once

namespace mantissa {

// Base of objects that others point at, or that own a handle: they can be neither copied nor moved.
class Pinned {
 public:
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;

 protected:
  Pinned() = default;
  ~Pinned() = default;
};

}  // namespace mantissa
