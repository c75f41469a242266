#include "workflows/data_settings.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/named_table.h"
#include "data/token_formats.h"
#include "workflows/run_folder.h"

namespace mantissa {
namespace {

constexpr auto kFormats = std::to_array<Named<DataFormat>>({{"auto", DataFormat::automatic},
                                                            {"text", DataFormat::text},
                                                            {"records", DataFormat::records},
                                                            {"tokens", DataFormat::tokens},
                                                            {kLegacyDataFormat, DataFormat::automatic}});
constexpr auto kDocuments =
    std::to_array<Named<Documents>>({{"apart", Documents::apart}, {"joined", Documents::joined}});
constexpr auto kAllAreTargets = std::to_array<Named<bool>>({{"assistant", false}, {"all", true}});

Documents documents_of(const TrainConfig& config) {
  return config.has_documents() ? row_named(kDocuments, config.documents(), "`documents`").value
                                : Documents::automatic;
}

std::filesystem::path cache_of(const TrainConfig& config) {
  if (config.has_cache_dir()) return config.cache_dir();
  for (const auto& [variable, below] :
       {std::pair{"XDG_CACHE_HOME", "mantissa"}, {"HOME", ".cache/mantissa"}}) {
    if (const char* folder = std::getenv(variable); folder != nullptr && *folder == '/')
      return std::filesystem::path(folder) / below;
  }
  return {};
}

ReadOptions read_options(const TrainConfig& config) {
  ReadOptions options;
  if (config.has_data_format())
    options.format = row_named(kFormats, config.data_format(), "`data_format`").value;
  if (config.has_loss_on())
    options.all_are_targets = row_named(kAllAreTargets, config.loss_on(), "`loss_on`").value;
  require(!config.has_token_bytes() || config.token_bytes() == 2 || config.token_bytes() == 4,
          "`token_bytes` must be 2 or 4, not {}", config.token_bytes());
  options.legacy = lower_case(config.data_format()) == kLegacyDataFormat;
  options.text_field = config.text_field();
  options.token_bytes = config.token_bytes();
  options.cache = cache_of(config);
  return options;
}

std::vector<std::filesystem::path> file_names(const TrainConfig& config) {
  std::vector<std::filesystem::path> names;
  for (const auto* paths : {&config.data(), &config.val_data()}) {
    for (const std::string& path : *paths) names.push_back(std::filesystem::path(path).filename());
  }
  return names;
}

}  // namespace

void check_data_settings(const TrainConfig& config) {
  read_options(config);
  documents_of(config);
  const auto& weights = config.data_weights();
  if (weights.empty()) return;
  require(weights.size() == config.data_size(), "`data_weights` has {}, but `data` has {}; give one for each",
          counted(weights.size(), "weight"), counted(config.data_size(), "path"));
  for (const double weight : weights)
    require(weight >= 0 && weight <= 1e18, "`data_weights` must be from 0 to 1e18, not {}", weight);
  require(*std::max_element(weights.begin(), weights.end()) > 0, "`data_weights` are all 0");
}

TextFormat text_format_of(const ModelFolder* folder) {
  if (folder == nullptr) return {};
  require(folder->takes_text(),
          "{} has a vocabulary of {} but no tokenizer.json, so text has no tokens for it; copy that file "
          "into it, make one by saving the tokenizer with `transformers`, or give token files",
          folder->path(), folder->config().vocab);
  Tokenizer tokenizer = folder->tokenizer();
  try {
    return {std::move(tokenizer), folder->extras().files, folder->start_token(), folder->end_tokens()};
  } catch (const Error& error) {
    fail("{}: {}", folder->path(), error.what());
  }
}

std::vector<std::pair<std::string, std::string>> sampling_settings(const Dataset& data) {
  std::string cuts, weights;
  for (const Source& source : data.sources) {
    cuts.append(cuts.empty() ? "" : ",").append(source.is_packed ? "apart" : "joined");
    if (source.weight) weights.append(weights.empty() ? "" : ",").append(fmt::to_string(*source.weight));
  }
  return {{"--documents", cuts},
          {"--data-weights", weights.empty() ? "not given" : weights},
          {"--loss-on", data.contents.has_marked_targets ? "assistant" : "all"}};
}

DataOpener::DataOpener(const TrainConfig& config, int64_t vocab, const ModelFolder* folder,
                       const Communicator& ranks, Feedback feedback)
    : config_(config), folder_(folder), feedback_(std::move(feedback)), options_(read_options(config)) {
  check_data_settings(config);
  options_.vocab = vocab;
  options_.ranks = &ranks;
  options_.note = feedback_.note;
}

std::vector<std::vector<DataFile>> DataOpener::list(const Paths& paths) {
  require(!paths.empty(), "there is no data; name text, records or token files with `data`");
  std::vector<std::vector<DataFile>> files;
  for (const std::string& path : paths) {
    files.push_back(files_at(path, options_));
    // Token files also serve a model whose tokenizer we cannot read.
    if (!std::ranges::all_of(files.back(), &DataFile::holds_tokens) && !std::exchange(has_text_format_, true))
      options_.text = text_format_of(folder_);
    if (options_.legacy && files_at(path, {.format = DataFormat::records})[0].kind != DataFile::Kind::csv)
      feedback_.note(message(
          "{} is read as text, as the first release did; `data_format` auto reads its records", path));
  }
  if (!has_text_format_ && folder_ != nullptr && documents_of(config_) == Documents::apart)
    options_.text.end_tokens = folder_->end_tokens();
  options_.progress = feedback_.progress("tokenising");
  return files;
}

Dataset DataOpener::open(const Paths& paths, bool is_weighted, bool is_joined) {
  DatasetOptions choices{.documents = is_joined ? Documents::joined : documents_of(config_)};
  if (is_weighted) choices.weights.assign(config_.data_weights().begin(), config_.data_weights().end());
  const std::vector<std::vector<DataFile>> files = list(paths);
  Dataset data = Dataset::open({paths.begin(), paths.end()}, files, choices, options_);
  is_one_stream_ = is_joined;
  seen_.has_boundaries |= data.contents.has_boundaries;
  seen_.has_bare_ids |= data.contents.has_bare_ids;
  seen_.has_marked_targets |= data.contents.has_marked_targets;
  note_contents(data.contents.counts);
  return data;
}

TokenCounts DataOpener::write_tokens(const std::filesystem::path& out) {
  std::vector<DataFile> all;
  for (const std::vector<DataFile>& files : list(config_.data()))
    all.insert(all.end(), files.begin(), files.end());
  for (DataFile& file : all) check_content(file, options_);
  options_.all_are_targets = is_one_stream_ = true;
  const TokenCounts counts = write_token_file(all, options_, out);
  note_contents(counts);
  if (counts.chats > 0)
    feedback_.note(
        "a token file cannot mark the assistant's turns, so training on it learns all of each chat");
  return counts;
}

void DataOpener::note_contents(const TokenCounts& counts) {
  note_unknown_bytes(counts.unknown_bytes, feedback_);
  if (counts.null_records > 0)
    feedback_.note(
        fmt::format("left out {} whose text or chat is null", counted(counts.null_records, "record")));
  if (counts.unknown_roles > 0 && !options_.all_are_targets)
    feedback_.note(fmt::format("found {} with an unusual role; only the role \"assistant\" gives targets",
                               counted(counts.unknown_roles, "message")));
  const TextFormat& text = options_.text;
  if (counts.chats > 0 && seen_.counts.chats == 0 && text.chat_templates.empty())
    feedback_.note(kPlainTemplateNote);
  if (counts.records > counts.chats && seen_.counts.records == seen_.counts.chats &&
      text.tokenizer.tables() != nullptr && text.end_tokens.empty())
    feedback_.note("the model names no end token, so each document ends in a newline");
  seen_.counts += counts;
}

void DataOpener::note_idle_settings() const {
  const auto idle_if = [&](bool applies, std::string_view setting, std::string_view reason) {
    if (applies)
      feedback_.note(with_settings(fmt::format("`{}` has no effect, because {}", setting, reason)));
  };
  constexpr const char* kOneStream = "this command takes the data as one stream";
  const bool may_mark = seen_.counts.chats > 0 || seen_.has_marked_targets;
  idle_if(config_.has_text_field() && seen_.counts.records == 0, "text_field", "no file is read as records");
  idle_if(config_.has_token_bytes() && !seen_.has_bare_ids, "token_bytes",
          "no file holds ids without a header or an index");
  idle_if(config_.has_loss_on() && (is_one_stream_ || !may_mark), "loss_on",
          is_one_stream_ ? kOneStream : "there are no chats");
  idle_if(documents_of(config_) == Documents::apart && (is_one_stream_ || !seen_.has_boundaries), "documents",
          is_one_stream_ ? kOneStream : "plain text is one stream");
  idle_if(!config_.data_weights().empty() && (is_one_stream_ || config_.data_size() == 1), "data_weights",
          is_one_stream_ ? kOneStream : "`data` has only one path");
}

TrainConfig continuing_its_data_format(TrainConfig config) {
  const std::filesystem::path file = std::filesystem::path(config.out()) / kConfigFile;
  if (config.has_data_format() || config.out().empty() || !is_taken(file)) return config;
  try {
    const TrainConfig earlier = ConfigFile(file).config();
    if (earlier.data_format() == kLegacyDataFormat && file_names(earlier) == file_names(config))
      config.set_data_format(kLegacyDataFormat);
  } catch (const Error&) {
    return config;  // the folder is not one of ours, which opening it reports
  }
  return config;
}

}  // namespace mantissa
