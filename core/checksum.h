#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

struct XXH3_state_s;

namespace mantissa {

// XXH3's 64 bits, of bytes that come in any pieces.
class Checksum {
 public:
  Checksum();

  static uint64_t of(std::string_view bytes);
  void add(std::string_view bytes);
  uint64_t value() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace mantissa
