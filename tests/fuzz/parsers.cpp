// libFuzzer's entry points. Each parser reads a valid fixture in which the fuzzer's bytes replace one file.
// The parser may succeed or throw `Error`; anything else is a bug.

#include <unistd.h>

#include <cstdlib>

#include "chat/chat_template.h"
#include "core/checksum.h"
#include "core/files.h"
#include "core/json.h"
#include "core/named_table.h"
#include "core/safetensors.h"
#include "data/corpus.h"
#include "data/samples.h"
#include "inference/engine.h"
#include "inference/generate.h"
#include "kernels/threads.h"
#include "models/model_folder.h"
#include "server/call.h"
#include "train/checkpoint/rank_files.h"
#include "workflows/inputs.h"
#include "workflows/report.h"
#include "workflows/run_plan.h"

namespace mantissa {
namespace {

using Path = std::filesystem::path;

const Path& fixtures() {
  static const Path kFolder = MANTISSA_FIXTURES;
  return kFolder;
}

void run_model(const Path& folder, const Path& adapter = {}) {
  const ModelFolder stored =
      adapter.empty() ? ModelFolder(folder) : ModelFolder(folder).with_adapter(adapter);
  if (stored.config().layers > 64) return;  // many layers are slow, which is not a bug
  Transformer model(stored.config());
  stored.load_into(model);

  model.initialize();
  generate(model, std::vector{0, 1}, {.tokens = 2, .end_tokens = stored.end_tokens()});
}

void read_safetensors(const Path& file) {
  const SafetensorsReader reader(file);
  for (const StoredTensor& tensor : reader.tensors()) reader.read(tensor);
}

void read_tokens(const Path& file) {
  const Corpus corpus({file}, {.vocab = 70000});
  corpus.fingerprint();
}

void read_dataset(const std::vector<Path>& paths, DataFormat format) {
  const ReadOptions options{.vocab = 70000, .format = format, .note = [](const std::string& /*note*/) {}};
  for (const Path& path : paths) {
    try {
      const Dataset data =
          Dataset::open({path}, {files_at(path, options)}, {.documents = Documents::apart}, options);
      TrainingSamples(data, {.batch = 2, .context = 32}).from_sample(0);
    } catch (const Error&) {
      continue;
    }
  }
}

// The same bytes are read under each name.
std::vector<Path> copies_of(const Path& file, std::initializer_list<const char*> names) {
  std::vector<Path> copies;
  for (const char* name : names)
    File(copies.emplace_back(file.parent_path() / name), File::Mode::replace)
        .append(read_file(file, INT64_MAX));
  return copies;
}

void read_json_records(const Path& file) { read_dataset({file}, DataFormat::records); }

void read_tables(const Path& file) {
  read_dataset(copies_of(file, {"a.csv", "a.tsv"}), DataFormat::automatic);
}

void read_token_indexes(const Path& file) {
  copies_of(file, {"a.idx", "a.ds.index", "a.npy"});
  const Path folder = file.parent_path();
  for (const char* name : {"a.bin", "a.ds"})
    File(folder / name, File::Mode::replace).append(std::string(16, '\1'));
  read_dataset({folder / "a.bin", folder / "a.ds", folder / "a.npy"}, DataFormat::automatic);
}

void render_template(const Path& file) {
  TextFormat format;
  format.chat_templates["default"] = read_file(file, INT64_MAX);
  Chat chat{.tools = jinja::from_json(R"([{"name": "f", "parameters": {"a": [1, 2.5, null]}}])")};
  chat.add("user", "한 a,b\n");
  chat.add("assistant", "c");
  Encoder encoder(format.tokenizer);
  ChatTemplate(format).samples(chat, false, encoder);
}

void use_tokenizer(const Path& file) {
  const Tokenizer tokenizer(file);
  tokenizer.decode(tokenizer.encode("The fox's 123 한국어\r\n  <|end|> <pad> stone\xFF"));
}

void tokenize_text(const Path& file) {
  static const Tokenizer kPlain(fixtures() / "tokenizers/llama3.json"),
      kStripping(fixtures() / "tokenizers/smollm.json"), kNormalizing(fixtures() / "tokenizers/qwen2.json");
  const std::string text = read_file(file, INT64_MAX);
  if (kPlain.decode(kPlain.encode(text)) != text) std::abort();
  kStripping.encode(text);
  kNormalizing.encode(text);
}

// Appends a valid checksum, because otherwise every mutated manifest would be rejected before it is parsed.
void read_checkpoint(const Path& file) {
  const std::string body = read_file(file, INT64_MAX);
  const uint64_t checksum = Checksum::of(body);
  File(file, File::Mode::append).append({reinterpret_cast<const char*>(&checksum), sizeof checksum});
  const Manifest manifest = read_manifest(file.parent_path());
  for (int rank = 0; manifest.version() <= kCheckpointVersion && rank < manifest.files_size(); ++rank)
    verify_rank_file(manifest, file.parent_path(), rank);
}

struct Parser {
  std::string_view name;
  const char *folder, *file;
  void (*read)(const Path& file);
};

void report_its_folder(const Path& file) { write_report(file.parent_path()); }

void plan_its_run(const Path& file) {
  TrainConfig config = ConfigFile(file).config();
  config.clear_teacher();
  config.clear_tokenizer();
  config.clear_init();  // these could name any file of the machine
  RunPlan(config, 1, Device::cpu).workload();
}

void draft_with_its_head(const Path& file) {
  static const std::unique_ptr<LanguageModel> kModel = load_frozen(ModelFolder(fixtures() / "llama"));
  kModel->initialize();
  InferenceEngine engine(*kModel, {.cache_tokens = 16, .speculation = {.head = file.parent_path()}});
  engine.submit({.prompt = {1, 2}, .tokens = 5});
  engine.run();
}

void read_request(const Path& file) {
  static const server::ServedModel kModel{
      .prompt_tokens = [](const std::string& text) { return Tokenizer().encode(text); },
      .chat_template = ChatTemplate(TextFormat()),
      .context = 64};
  const std::string body = read_file(file, INT64_MAX);
  server::read_call(body, body.find("messages") != std::string::npos, kModel);
}

void run_its_model(const Path& file) { run_model(file.parent_path()); }

constexpr auto kParsers = std::to_array<Parser>({
    {"safetensors", "adapters/gpt2", "adapter_model.safetensors", read_safetensors},
    {"tokens", "v1/tokens", "text.bin", read_tokens},
    {"indexes", "records", "rows.npy", read_token_indexes},
    {"records", "records", "chats.jsonl", read_json_records},
    {"tables", "records", "documents.csv", read_tables},
    {"template", "records", "snippets.jinja", render_template},
    {"tokenizer", "tokenizers", "smollm.json", use_tokenizer},
    {"text", "v1/run", "text.txt", tokenize_text},
    {"config", "llama", "config.json", run_its_model},
    {"weights", "v1/atom", "model.safetensors", run_its_model},
    {"packing", "v1/int4", "config.json", run_its_model},
    {"family", "gemma3", "config.json", run_its_model},
    {"rope", "phi3", "config.json", run_its_model},
    {"schemes", "packed/mixed", "config.json", run_its_model},
    {"gptq", "packed/gptq-act-order", "model.safetensors", run_its_model},
    {"sentencepiece", "tokenizers", "llama2.json", use_tokenizer},
    {"added", "records/model", "tokenizer_config.json",
     [](const Path& file) { Tokenizer::of_folder(file.parent_path()).encode("a<b>"); }},
    {"adapter", "adapters/trained-rows", "adapter_config.json",
     [](const Path& file) { run_model(fixtures() / "llama-tied", file.parent_path()); }},
    {"draft", "v2/drafts/eagle3", "config.json", draft_with_its_head},
    {"completion", "requests", "completion.json", read_request},
    {"chat", "requests", "chat.json", read_request},
    {"checkpoint", "v1/run/checkpoints/step-00000003", "manifest.pb", read_checkpoint},
    {"history", "v2/history", "history.json", report_its_folder},
    {"metrics", "v2/history", "metrics.jsonl", report_its_folder},
    {"comparison", "v1/comparison", "settings.json", report_its_folder},
    {"recipes", "v1/comparison", "config.textproto", plan_its_run},
});

class Subject {
 public:
  Subject() : parser_(row_named(kParsers, setting("MANTISSA_FUZZ_PARSER"), "parser")) {
    copy(fixtures() / parser_.folder, folder_);
    const std::string seed = read_file(folder_ / parser_.file, INT64_MAX);
    write_file(Path(setting("MANTISSA_FUZZ_CORPUS")) / "seed",
               seed.substr(0, seed.size() - (parser_.read == read_checkpoint ? 8 : 0)));
    set_thread_count(1);
  }
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;
  ~Subject() {
    std::error_code ignored;
    remove_all(folder_, ignored);
  }

  void read(std::string_view bytes) const {
    File(folder_ / parser_.file, File::Mode::replace).append(bytes);
    parser_.read(folder_ / parser_.file);
  }

  static const Subject& get() {
    static const Subject kSubject;
    return kSubject;
  }

 private:
  static const char* setting(const char* name) {
    const char* value = std::getenv(name);
    require(value != nullptr, "{} is not set; scripts/sanitize --fuzz sets it", name);
    return value;
  }

  const Parser& parser_;
  Path folder_ = std::filesystem::temp_directory_path() / fmt::format("mantissa-fuzz-{}", getpid());
};

}  // namespace
}  // namespace mantissa

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  mantissa::Subject::get();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  mantissa::Subject::get().read({reinterpret_cast<const char*>(data), size});
  return 0;
} catch (const mantissa::Error&) {
  return 0;
}
// NOLINTEND(readability-identifier-naming)
