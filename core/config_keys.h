#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/json.h"

namespace mantissa {

// Reads typed settings from a JSON object. Each key is removed as it is read, so `rest()` holds the unread
// ones. A setting may have several names, whose values must agree. A null value counts as absent.
class ConfigKeys {
 public:
  using Names = std::initializer_list<const char*>;

  // `prefix` goes before each key in messages.
  explicit ConfigKeys(Json object, std::string prefix = "")
      : rest_(std::move(object)), prefix_(std::move(prefix)) {}

  std::optional<int64_t> whole(Names names);
  std::optional<double> number(Names names);
  std::optional<bool> flag(Names names);
  std::optional<std::string> text(Names names);
  // These two read a list, which is empty if the key is absent.
  std::vector<std::string> texts(const char* name);
  std::vector<double> numbers(const char* name);
  // For a key whose null differs from its absence, which gives `absent`.
  std::optional<int64_t> whole_or(const char* name, std::optional<int64_t> absent) {
    return rest_.contains(name) ? whole({name}) : absent;
  }
  std::optional<ConfigKeys> object(Names names, std::string_view label);

  // Throws unless the setting is absent or equals `implemented`, the only supported value.
  void only(const char* name, const Json& implemented);

  const Json& rest() const { return rest_; }

 private:
  Json take(Names names, bool (Json::*has_type)() const noexcept, std::string_view type);

  Json rest_;
  std::string prefix_;
};

}  // namespace mantissa
