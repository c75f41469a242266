#include "cli/outputs.h"

#include <algorithm>

#include "autograd/forward_context.h"
#include "core/named_table.h"
#include "models/hf/tensor_names.h"
#include "workflows/run_folder.h"

namespace mantissa::cli {
namespace {

// The lock of an output folder. It has content from when the folder was found empty until the model is
// complete, so the model files beside such a lock are a killed job's.
constexpr const char* kUnfinished = ".unfinished";

const std::filesystem::path& checked_file(const std::filesystem::path& out,
                                          const std::vector<std::filesystem::path>& inputs) {
  require(!out.empty(), "name the file to write with --out");
  std::error_code absent;
  require(out.has_filename() && !is_directory(out, absent), "--out {} is a folder; name a file", out);
  require(!exists(out, absent) || is_regular_file(out, absent), "cannot write {}: it is not a regular file",
          out);
  for (const std::filesystem::path& input : inputs)
    require(!equivalent(out, input, absent), "--out {} would overwrite the input {}; choose another", out,
            input);
  return out;
}

// Returns what a killed job has left in the folder, and throws if the folder holds anything else.
std::vector<std::filesystem::path> leftovers_in(const std::filesystem::path& out) {
  require(!out.empty(), "name a new folder with --out");
  require_no_file(out);
  std::error_code absent;
  const bool is_unfinished = is_taken(out / kUnfinished) && !is_empty(out / kUnfinished, absent);
  std::vector<std::filesystem::path> entries = entries_of(out);
  std::erase(entries, out / kUnfinished);
  for (const std::filesystem::path& entry : entries) {
    require(AtomicFile::is_draft(entry) || (is_unfinished && is_model_file(entry.filename())),
            "--out {} is not empty, and nothing is overwritten; name a new folder, or remove it", out);
  }
  return entries;
}

std::filesystem::path lock_in(const std::filesystem::path& out) {
  leftovers_in(out);
  return out / kUnfinished;
}

}  // namespace

OutputFile::OutputFile(const std::filesystem::path& out, const std::vector<std::filesystem::path>& inputs)
    : lock_file_(checked_file(out, inputs).parent_path() / ("." + out.filename().native() + ".lock")),
      lock_(lock_file_, out) {
  remove_drafts(absolute(out).parent_path(), out.filename());
}

OutputFile::~OutputFile() {
  std::error_code ignored;
  remove(lock_file_, ignored);
}

std::vector<std::filesystem::path> inputs_of(const std::filesystem::path& model,
                                             const std::vector<std::string>& data) {
  std::vector<std::filesystem::path> inputs = entries_of(model);
  std::erase_if(inputs, [](const std::filesystem::path& file) {
    return file.extension() == ".gguf" ||
           (file.extension() == ".bin" && !file.filename().native().starts_with("pytorch_model"));
  });
  inputs.insert(inputs.end(), data.begin(), data.end());
  return inputs;
}

OutputFolder::OutputFolder(const std::filesystem::path& out)
    : out_(out), existed_(is_taken(out)), lock_(lock_in(out), out) {
  try {
    std::ranges::for_each(leftovers_in(out),
                          remove_path);  // again, since another job may have finished meanwhile
  } catch (const Error&) {
    remove_path(out / kUnfinished);
    throw;
  }
  File marker(out / kUnfinished, File::Mode::append);
  marker.append("A job is writing a model here, or was killed while it did.\n");
  marker.finish();
}

OutputFolder::~OutputFolder() {
  if (!lock_.is_in_place()) return;  // whatever is at that path now is not ours
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(out_, ignored); !is_saved_ && entry != end(entry);
       entry.increment(ignored)) {
    if (is_model_file(entry->path().filename())) remove_all(entry->path(), ignored);
  }
  remove(out_ / kUnfinished, ignored);
  if (!is_saved_ && !existed_) remove(out_, ignored);
}

void OutputFolder::write(LanguageModel& model, const SaveOptions& options) {
  for (const StoredParameter& stored : stored_parameters(model)) {
    const bool stays_packed = stored.parameter->is_packed() && !options.unpack;
    require(stays_packed || all_finite(merged_value(stored)), "{} has non-finite values",
            stored.parameter->name());
  }
  lock_.require_in_place();
  save_model(model, out_, options);
}

DType dtype_to_save(const std::string& name, const ModelFolder& folder) {
  constexpr auto kDtypes =
      std::to_array<Named<DType>>({{"fp32", DType::fp32}, {"bf16", DType::bf16}, {"fp16", DType::fp16}});
  return name.empty() ? folder.stored_dtype() : row_named(kDtypes, name, "--dtype").value;
}

}  // namespace mantissa::cli
