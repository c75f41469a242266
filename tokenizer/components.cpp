#include "tokenizer/components.h"

#include "core/check.h"

namespace mantissa {
namespace {

constexpr size_t kMaxComponents = 64;

// Appends the components in `json` to `components`, flattening each Sequence.
void list_components(const Json& json, const char* role, const char* list,
                     std::vector<Component>& components) {
  if (json.is_null()) return;
  require(json.is_object() && components.size() < kMaxComponents,
          "the {} must be an object, or a sequence of at most {}", role, kMaxComponents);
  ConfigKeys keys(json, fmt::format("the {}'s ", role));
  const std::string type = keys.text({"type"}).value_or("");
  if (type != "Sequence") return components.push_back({type, keys});
  for (const Json& part : member(json, list)) list_components(part, role, list, components);
}

}  // namespace

std::vector<Component> components_of(const Json& file, const char* role, const char* list) {
  std::vector<Component> components;
  list_components(member(file, role), role, list, components);
  return components;
}

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  return object.contains(key) ? object[key] : kNull;
}

}  // namespace mantissa
