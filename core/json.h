#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace mantissa {

using Json = nlohmann::json;

constexpr int64_t kMaxJsonBytes = int64_t{100} << 20;
constexpr int kMaxJsonDepth = 64;

// Parses one JSON object, naming `origin` in errors. A duplicate key is an error, since either value may be
// the intended one.
Json parse_json_object(std::string_view text, const std::filesystem::path& origin);
Json read_json_object(const std::filesystem::path& path);

// The same for settings that Python wrote. Its NaN and Infinity become objects, so no reader takes one for a
// number.
Json parse_python_json_object(std::string_view text, const std::filesystem::path& origin);
Json read_python_json_object(const std::filesystem::path& path);

// The number under `key`, or NaN if there is none. `to_text` writes a non-finite number as null.
double number_at(const Json& object, const char* key);

// Widens a float through its shortest decimal form, so that JSON shows 1e-5 and not 9.999999747378752e-06.
double widened_as_decimal(float value);

// Serialises `json`, on one line unless `indent` is given. Non-finite numbers become null, and bytes that are
// not UTF-8 become U+FFFD.
std::string to_text(const Json& json, int indent = -1);

}  // namespace mantissa
