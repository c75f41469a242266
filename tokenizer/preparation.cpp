#include "tokenizer/preparation.h"

#include "core/named_table.h"
#include "core/text.h"
#include "tokenizer/components.h"

namespace mantissa {
namespace {

using Behavior = WordSplitter::Behavior;
using Prepend = WordSplitter::Prepend;

// Normalisers could multiply a text's length with each step.
constexpr size_t kMostGrowth = 64;

constexpr auto kNormalForms = std::to_array<Named<NormalForm>>({{"nfc", NormalForm::nfc},
                                                                {"nfd", NormalForm::nfd},
                                                                {"nfkc", NormalForm::nfkc},
                                                                {"nfkd", NormalForm::nfkd}});
constexpr auto kBehaviors =
    std::to_array<Named<Behavior>>({{"isolated", Behavior::isolated},
                                    {"removed", Behavior::removed},
                                    {"mergedwithprevious", Behavior::merged_with_previous},
                                    {"mergedwithnext", Behavior::merged_with_next},
                                    {"contiguous", Behavior::contiguous}});
constexpr auto kPrepends = std::to_array<Named<Prepend>>(
    {{"never", Prepend::never}, {"first", Prepend::first}, {"always", Prepend::always}});

// Calls `visit` for each match and for each stretch between matches, in order.
void for_each_part(const Pattern& pattern, std::string_view text,
                   FunctionRef<void(size_t first, size_t end, bool is_match)> visit) {
  size_t done = 0;
  while (const auto match = pattern.find(text, done)) {
    if (match->end <= match->first) break;  // a pattern with \K can still give an empty match
    if (match->first > done) visit(done, match->first, false);
    visit(match->first, done = match->end, true);
  }
  if (done < text.size()) visit(done, text.size(), false);
}

// Whether two neighbouring parts belong to one word.
bool joins(Behavior behavior, bool left_is_match, bool right_is_match) {
  if (behavior == Behavior::merged_with_previous) return right_is_match && !left_is_match;
  if (behavior == Behavior::merged_with_next) return left_is_match && !right_is_match;
  return behavior == Behavior::contiguous && left_is_match == right_is_match;
}

WordSplitter by_pattern(const std::string& expression) { return {expression, Pattern(expression)}; }

WordSplitter by_own_pattern(Component& component) {
  ConfigKeys keys = component.keys.object({"pattern"}, "pattern").value_or(ConfigKeys(Json::object()));
  const std::optional<std::string> text = keys.text({"String"}), expression = keys.text({"Regex"});
  require(text || expression, "a {} has neither a Regex nor a String", component.type);
  WordSplitter splitter =
      text ? WordSplitter{*text, Pattern::literal(*text)} : by_pattern(expression.value_or(""));
  require(!splitter.pattern.value().may_match_nothing(),
          "the pattern '{:.200}' can match no text at all, which is not implemented", splitter.expression);
  return splitter;
}

Normalizer read_normalizer(Component& component) {
  if (const auto* form = find_named(kNormalForms, component.type)) return {.form = form->value};
  if (component.type == "Prepend") return {.content = component.keys.text({"prepend"}).value_or("")};
  require(component.type == "Replace",
          "the normalizer '{:.60}' is not implemented; only NFC, NFD, NFKC, NFKD, Prepend and Replace are",
          component.type);
  return {.pattern = by_own_pattern(component).pattern,
          .content = component.keys.text({"content"}).value_or("")};
}

WordSplitter read_metaspace(ConfigKeys& keys) {
  const std::string space = keys.text({"replacement"}).value_or(kSpaceMark);
  require(!space.empty() && first_character(space).bytes == space.size(),
          "Metaspace's replacement must be one character");
  WordSplitter splitter{.expression = space, .behavior = Behavior::merged_with_next, .space = space};
  if (keys.flag({"split"}).value_or(true)) splitter.pattern = Pattern::literal(space);
  splitter.prepend =
      row_named(kPrepends, keys.text({"prepend_scheme"}).value_or("always"), "prepend_scheme").value;
  if (!keys.flag({"add_prefix_space"}).value_or(true)) splitter.prepend = Prepend::never;  // the older key
  return splitter;
}

WordSplitter read_splitter(Component& component) {
  auto& [type, keys] = component;
  if (type == "Metaspace") return read_metaspace(keys);
  if (type == "Digits")
    return by_pattern(keys.flag({"individual_digits"}).value_or(false) ? R"(\p{N})" : R"(\p{N}+)");
  if (type == "ByteLevel") {
    WordSplitter splitter = keys.flag({"use_regex"}).value_or(true) ? by_pattern(kGpt2Words) : WordSplitter();
    splitter.prepend = keys.flag({"add_prefix_space"}).value_or(true) ? Prepend::always : Prepend::never;
    return splitter;
  }
  require(type == "Split",
          "the pre_tokenizer '{:.60}' is not implemented; only ByteLevel, Metaspace, Split and Digits are",
          type);
  WordSplitter splitter = by_own_pattern(component);
  splitter.behavior =
      row_named(kBehaviors, keys.text({"behavior"}).value_or("isolated"), "Split behavior").value;
  splitter.inverts = keys.flag({"invert"}).value_or(false);
  return splitter;
}

}  // namespace

std::string words_with_digits(std::string_view digits) {
  return fmt::format(
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
      digits);
}

std::string Normalizer::apply(std::string_view text, Place place) const {
  if (form) return normalized(text, *form);
  if (!pattern) return (text.empty() || place == Place::continued ? "" : content) + std::string(text);
  std::string changed;
  for_each_part(*pattern, text, [&](size_t first, size_t end, bool is_match) {
    changed += is_match ? std::string_view(content) : text.substr(first, end - first);
    require(changed.size() <= kMostGrowth * (text.size() + 1),
            "a normalizer makes the text over {} times as long", kMostGrowth);
  });
  return changed;
}

void WordSplitter::split(std::string_view text, Place place,
                         FunctionRef<void(std::string_view, Place)> visit) const {
  std::string changed;
  if (space != " ") text = changed = replaced(text, " ", space);
  if (((prepend == Prepend::always && place != Place::continued) ||
       (prepend == Prepend::first && place == Place::start)) &&
      !text.starts_with(space))
    text = changed = space + std::string(text);
  if (!pattern) return visit(text, place);
  size_t word = 0;
  bool was_match = false;
  const auto end_word = [&](size_t end) {
    if (end > word && (behavior != Behavior::removed || !was_match))
      visit(text.substr(word, end - word), word == 0 ? place : Place::inner);
    word = end;
  };
  for_each_part(*pattern, text, [&](size_t first, size_t /*end*/, bool is_match) {
    if (!joins(behavior, was_match, is_match != inverts)) end_word(first);
    was_match = is_match != inverts;
  });
  end_word(text.size());
}

Preparation::Preparation(const Json& file) {
  for (Component& component : components_of(file, "normalizer", "normalizers"))
    normalizers.push_back(read_normalizer(component));
  for (Component& stage : components_of(file, "pre_tokenizer", "pretokenizers")) {
    require(!is_byte_level, "its pre_tokenizer has a stage after ByteLevel, which is not implemented");
    splitters.push_back(read_splitter(stage));
    is_byte_level = stage.type == "ByteLevel";
  }
}

std::string Preparation::normalize(std::string_view text, Place place) const {
  std::string changed(text);
  for (const Normalizer& normalizer : normalizers) {
    changed = normalizer.apply(changed, place);
    require(changed.size() <= kMostGrowth * (text.size() + 1),
            "the normalizers make the text over {} times as long", kMostGrowth);
  }
  return changed;
}

}  // namespace mantissa
