#include "core/json.h"

#include <charconv>
#include <cmath>
#include <set>
#include <vector>

#include "core/check.h"
#include "core/files.h"

namespace mantissa {
namespace {

// Checks syntax, depth and duplicate keys without building the document. nlohmann's callback parser is not
// used, because it takes quadratic time.
class StructureCheck final : public nlohmann::json_sax<Json> {
 public:
  explicit StructureCheck(const std::filesystem::path& origin) : origin_(origin) {}

  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& key) override {
    require(open_keys_.back().insert(key).second, "{}: the key \"{}\" appears twice; keep one", origin_, key);
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view reason = error.what();
    // The reason quotes the file, which may not be UTF-8, so a round trip through JSON replaces bad bytes.
    fail("{} is not valid JSON in UTF-8:{:.200}", origin_,
         Json::parse(to_text(reason.substr(reason.find(']') + 1))).get<std::string>());
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }

 private:
  bool enter() {
    require(open_keys_.size() < kMaxJsonDepth, "{} nests deeper than the limit of {}", origin_,
            kMaxJsonDepth);
    open_keys_.emplace_back();
    return true;
  }

  bool leave() {
    open_keys_.pop_back();
    return true;
  }

  const std::filesystem::path& origin_;
  std::vector<std::set<std::string>> open_keys_;
};

// Python writes NaN and the infinities as bare words, which are not JSON. This spells them as `transformers`
// 5 does, which reads both spellings.
std::string with_floats_tagged(std::string_view text) {
  std::string tagged;
  for (size_t at = 0, end = 0; at < text.size(); at = end) {
    if (text[at] == '"') {
      for (end = at + 1; end < text.size() && text[end] != '"';) end += text[end] == '\\' ? 2 : 1;
      ++end;
    } else {
      end = std::max(text.find_first_of("\" \t\r\n,:[]{}", at), at + 1);
    }
    const std::string_view item = text.substr(at, end - at);
    tagged += item == "NaN" || item == "Infinity" || item == "-Infinity"
                  ? fmt::format(R"({{"__float__":"{}"}})", item)
                  : std::string(item);
  }
  return tagged;
}

}  // namespace

Json read_python_json_object(const std::filesystem::path& path) {
  return parse_python_json_object(read_file(path, kMaxJsonBytes), path);
}

Json parse_python_json_object(std::string_view text, const std::filesystem::path& origin) {
  return parse_json_object(with_floats_tagged(text), origin);
}

Json parse_json_object(std::string_view text, const std::filesystem::path& origin) {
  require(!text.starts_with("version https://git-lfs"),
          "{} is a Git LFS pointer; run `git lfs pull` in its folder", origin);
  StructureCheck check(origin);
  Json::sax_parse(text, &check);
  Json json = Json::parse(text);
  require(json.is_object(), "{} does not hold a JSON object", origin);
  return json;
}

Json read_json_object(const std::filesystem::path& path) {
  return parse_json_object(read_file(path, kMaxJsonBytes), path);
}

double number_at(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_number() ? object[key].get<double>() : NAN;
}

double widened_as_decimal(float value) {
  const std::string text = fmt::format("{}", value);
  double wide = 0;
  std::from_chars(text.data(), text.data() + text.size(), wide);
  return wide;
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace mantissa
