#include "core/config_keys.h"

#include <cmath>

#include "core/check.h"

namespace mantissa {
namespace {

template <class T>
std::optional<T> as(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<T>());
}

}  // namespace

Json ConfigKeys::take(Names names, bool (Json::*has_type)() const noexcept, std::string_view type) {
  Json found;
  const char* found_as = nullptr;
  for (const char* name : names) {
    Json value = rest_.value(name, Json());
    rest_.erase(name);
    if (value.is_null()) continue;
    require((value.*has_type)(), "{}{} must be {}, not {:.80}", prefix_, name, type, to_text(value));
    require(found.is_null() || found == value, "{0}{1} is {2}, but {0}{3} is {4}; keep one", prefix_,
            found_as == nullptr ? "" : found_as, to_text(found), name, to_text(value));
    found = std::move(value);
    found_as = name;
  }
  return found;
}

std::optional<int64_t> ConfigKeys::whole(Names names) {
  const std::optional<double> value = number(names);
  if (!value) return std::nullopt;
  require(std::abs(*value) < 0x1p53 && *value == std::trunc(*value), "{}{} must be a whole number, not {}",
          prefix_, *names.begin(), *value);
  return static_cast<int64_t>(*value);
}

std::optional<double> ConfigKeys::number(Names names) {
  return as<double>(take(names, &Json::is_number, "a number"));
}

std::optional<bool> ConfigKeys::flag(Names names) {
  return as<bool>(take(names, &Json::is_boolean, "true or false"));
}

std::optional<std::string> ConfigKeys::text(Names names) {
  return as<std::string>(take(names, &Json::is_string, "text"));
}

std::vector<std::string> ConfigKeys::texts(const char* name) {
  const Json list = take({name}, &Json::is_array, "a list");
  require(std::ranges::all_of(list, &Json::is_string), "{}{} must be a list of texts", prefix_, name);
  return as<std::vector<std::string>>(list).value_or(std::vector<std::string>());
}

std::vector<double> ConfigKeys::numbers(const char* name) {
  const Json list = take({name}, &Json::is_array, "a list");
  require(std::ranges::all_of(list, &Json::is_number), "{}{} must be a list of numbers", prefix_, name);
  return as<std::vector<double>>(list).value_or(std::vector<double>());
}

std::optional<ConfigKeys> ConfigKeys::object(Names names, std::string_view label) {
  Json value = take(names, &Json::is_object, "an object");
  if (value.is_null()) return std::nullopt;
  return ConfigKeys(std::move(value), fmt::format("{}{}.", prefix_, label));
}

void ConfigKeys::only(const char* name, const Json& implemented) {
  const Json value = rest_.value(name, Json());
  rest_.erase(name);
  require(value.is_null() || value == implemented, "{}{} = {:.80} is not implemented; only {:.80} is",
          prefix_, name, to_text(value), to_text(implemented));
}

}  // namespace mantissa
