#include "workflows/config.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "core/check.h"
#include "core/files.h"
#include "core/json.h"
#include "core/text.h"

namespace mantissa {
namespace {

namespace protobuf = google::protobuf;
using Field = protobuf::FieldDescriptor;

constexpr int64_t kConfigVersion = 2;

// A model folder sets these.
constexpr auto kModelFields =
    std::to_array<std::string_view>({"arch", "layers", "heads", "width", "context", "vocab"});
// These affect how long, where or how visibly a run trains, but not what it trains.
constexpr auto kIncidentalFields = std::to_array<std::string_view>({"steps",
                                                                    "micro_batch",
                                                                    "shard",
                                                                    "shard_group",
                                                                    "tensor_parallel",
                                                                    "recompute",
                                                                    "gradient_wire",
                                                                    "device",
                                                                    "threads",
                                                                    "no_cuda_graph",
                                                                    "timeout",
                                                                    "eval_every",
                                                                    "eval_tokens",
                                                                    "save_every",
                                                                    "keep",
                                                                    "keep_every",
                                                                    "blocking_saves",
                                                                    "report",
                                                                    "monitor",
                                                                    "save_operands",
                                                                    "precisions",
                                                                    "seeds",
                                                                    "within",
                                                                    "epochs",
                                                                    "cache_dir",
                                                                    "vary",
                                                                    "until_interval",
                                                                    "jobs",
                                                                    "first_seed",
                                                                    "token_cost",
                                                                    "sequence_parallel",
                                                                    "pipeline_parallel",
                                                                    "virtual_stages",
                                                                    "context_parallel",
                                                                    "expert_parallel"});

std::vector<const Field*> all_fields() {
  std::vector<const Field*> fields(TrainConfig::descriptor()->field_count());
  for (int index = 0; const Field*& field : fields) field = TrainConfig::descriptor()->field(index++);
  return fields;
}

std::vector<const Field*> fields_set_in(const TrainConfig& config) {
  std::vector<const Field*> fields;
  TrainConfig::GetReflection()->ListFields(config, &fields);
  return fields;
}

std::string spelled(std::string_view field) { return with_settings(fmt::format("`{}`", field)); }

class FirstError final : public protobuf::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int /*column*/, absl::string_view message) override {
#else
  void AddError(int line, int /*column*/, const std::string& message) override {
#endif
    if (line_ < 0) std::tie(line_, message_) = std::pair(std::max(line, 0), std::string(message));
  }

  std::string describe(const std::string& file, std::string_view text) const {
    for (int line = 0; line < line_; ++line) text.remove_prefix(text.find('\n') + 1);
    return fmt::format("{}, line {}: {:.200}\n  {:.200}", file, line_ + 1, message_,
                       text.substr(0, text.find_first_of("\r\n")));
  }

 private:
  int line_ = -1;
  std::string message_;
};

TrainConfig parse(std::string text, const std::string& file, protobuf::TextFormat::ParseInfoTree& places) {
  text = std::string(without_bom(text));
  require(text.find('\0') == std::string::npos, "{} is not text in UTF-8; save it as that", file);
  if (text.find('\n') == std::string::npos)
    std::ranges::replace(text, '\r', '\n');  // with CR line endings, a comment would never end
  FirstError error;
  protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.WriteLocationsTo(&places);
  TrainConfig config;
  const bool parsed = parser.ParseFromString(text, &config);
  require(config.version() <= kConfigVersion,
          "{} is version {}, from a newer Mantissa; this one reads up to {}", file, config.version(),
          kConfigVersion);
  if (!parsed) throw Error(error.describe(file, text));
  if (config.has_version() && config.version() == 1 && !config.has_data_format())
    config.set_data_format(kLegacyDataFormat);
  return config;
}

TrainConfig spelled_out(TrainConfig config) {
  config.set_version(kConfigVersion);
  config.clear_out();
  config.clear_from_step();
  config.clear_skip_batches();
  const protobuf::Reflection& fields = *TrainConfig::GetReflection();
  for (const Field* field : all_fields()) {
    if (!field->has_default_value() ||
        (config.has_init() && std::ranges::count(kModelFields, field->name()) > 0) ||
        (config.has_tokenizer() && field->name() == "vocab") ||
        (config.has_epochs() && field->name() == "steps"))
      continue;
    if (field->cpp_type() == Field::CPPTYPE_STRING) {
      fields.SetString(&config, field, text_of(config, *field));
    } else {
      protobuf::TextFormat::ParseFieldValueFromString(text_of(config, *field), field, &config);
    }
  }
  for (auto* paths : {config.mutable_data(), config.mutable_val_data()}) {
    for (std::string& path : *paths) path = std::filesystem::absolute(path);
  }
  if (config.has_init()) config.set_init(std::filesystem::absolute(config.init()).native());
  if (config.has_teacher()) config.set_teacher(std::filesystem::absolute(config.teacher()).native());
  if (config.has_tokenizer()) config.set_tokenizer(std::filesystem::absolute(config.tokenizer()).native());
  if (!config.cache_dir().empty())
    config.set_cache_dir(std::filesystem::absolute(config.cache_dir()).native());
  return config;
}

}  // namespace

TrainConfig parse_config(const std::string& text, const std::string& origin) {
  protobuf::TextFormat::ParseInfoTree places;
  return parse(text, origin, places);
}

std::string text_of(const TrainConfig& config, const Field& field) {
  if (field.cpp_type() == Field::CPPTYPE_STRING)
    return TrainConfig::GetReflection()->GetString(config, &field);
  std::string text;
  protobuf::TextFormat::PrintFieldValueToString(config, &field, -1, &text);
  return text;
}

TrainConfig overridden(TrainConfig config, const TrainConfig& overrides) {
  for (const Field* field : fields_set_in(overrides))
    TrainConfig::GetReflection()->ClearField(&config, field);
  // Each of these overrides replaces the other field too.
  if (overrides.has_steps()) config.clear_epochs();
  if (overrides.has_epochs()) config.clear_steps();
  if (!overrides.data().empty() && config.data_format() == kLegacyDataFormat) config.clear_data_format();
  config.MergeFrom(overrides);
  return config;
}

ConfigFile::ConfigFile(const std::string& file, const TrainConfig& overrides) : file_(file) {
  protobuf::TextFormat::ParseInfoTree places;
  if (!file.empty()) config_ = parse(read_file(file, kMaxConfigBytes), file, places);
  config_ = overridden(config_, overrides);
  const std::vector<const Field*> given = fields_set_in(overrides);
  for (const Field* field : fields_set_in(config_)) {
    if (std::ranges::count(given, field) > 0 ||
        (field->name() == "data_format" && config_.data_format() == kLegacyDataFormat))
      continue;
    lines_[std::string(field->name())] = places.GetLocation(field, field->is_repeated() ? 0 : -1).line + 1;
  }
}

void ConfigFile::locating_errors(FunctionRef<void(bool&)> work) const {
  bool has_started = false;
  try {
    work(has_started);
  } catch (const Error& error) {
    if (has_started) throw;
    throw Error(with_lines(error.what()));
  }
}

std::string ConfigFile::with_lines(const std::string& message) const {
  std::string located = message;
  for (const auto& [name, line] : lines_) {
    const Field& field = *TrainConfig::descriptor()->FindFieldByName(name);
    const auto says = [&](const std::string& words) { return message.find(words) != std::string::npos; };
    if (says(spelled(name) + " ") ||
        (!field.is_repeated() && says(fmt::format("'{}'", text_of(config_, field))))) {
      located += fmt::format("\n  {}, line {} sets {}", file_, line, name);
    }
  }
  return located;
}

std::string config_to_repeat(const TrainConfig& config) {
  protobuf::TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  std::string text;
  printer.PrintToString(spelled_out(config), &text);
  // A run's history holds this text in JSON, so a path that is not UTF-8 needs the default escapes.
  if (Json::parse(to_text(text)) != text) protobuf::TextFormat::PrintToString(spelled_out(config), &text);
  return text;
}

std::vector<std::string> settings_that_differ(const TrainConfig& earlier, const TrainConfig& asked) {
  const TrainConfig before = spelled_out(earlier), now = spelled_out(asked);
  std::vector<std::string> names;
  for (const Field* field : all_fields()) {
    const std::vector only{field};
    if (std::ranges::count(kIncidentalFields, field->name()) == 0 &&
        !protobuf::util::MessageDifferencer().CompareWithFields(before, now, only, only))
      names.push_back(field->name() == "recipe" ? "recipe" : spelled(field->name()));
  }
  return names;
}

}  // namespace mantissa
