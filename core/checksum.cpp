#include "core/checksum.h"

#include <xxhash.h>

#include <new>

namespace mantissa {

Checksum::Checksum() : state_(XXH3_createState(), XXH3_freeState) {
  if (XXH3_64bits_reset(state_.get()) != XXH_OK) throw std::bad_alloc();
}

uint64_t Checksum::of(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }
void Checksum::add(std::string_view bytes) { XXH3_64bits_update(state_.get(), bytes.data(), bytes.size()); }
uint64_t Checksum::value() const { return XXH3_64bits_digest(state_.get()); }

}  // namespace mantissa
