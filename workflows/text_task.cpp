#include "workflows/text_task.h"

#include <fmt/ranges.h>

#include "analysis/estimates/memory.h"
#include "autograd/linear_op.h"
#include "autograd/parameter_storage.h"
#include "chat/chat_template.h"
#include "chat/jinja/strings.h"
#include "core/check.h"
#include "core/checksum.h"
#include "core/device_runtime.h"
#include "core/json.h"
#include "core/named_table.h"
#include "core/text.h"
#include "kernels/threads.h"
#include "models/draft_folder.h"
#include "models/family.h"
#include "models/hf/qat_scales.h"
#include "nn/stage_call.h"
#include "parallel/together.h"
#include "precision/fixed_grid.h"
#include "precision/packed_weight.h"
#include "workflows/data_settings.h"
#include "workflows/run_folder.h"

namespace mantissa {
namespace {

// Host bytes per layer for names, plans and tape entries, which matter in a very deep and narrow model.
constexpr double kBookkeepingPerLayer = 16 << 10;

RunPlan plan_that_fits(const TrainConfig& config, const World& world, Device device,
                       const std::optional<ModelFolder>& init) {
  RunPlan plan(config, world.size(), device, init ? &*init : nullptr);
  const estimates::Memory needed = estimates::training_memory(plan.workload(), device, thread_count());
  const double on_host =
      device == Device::cpu ? kBookkeepingPerLayer * static_cast<double>(plan.model.layers) : 0;
  require_memory(
      device, needed.total() + on_host, world.communicator().ranks_on_node(), "training",
      message(
          "weights and optimiser take {} (see `shard`, `width`, `layers` and `vocab`), and the batch and "
          "activations {} (see `recompute`, `batch`, `micro_batch` and `context`); `mantissa plan` finds a "
          "layout that fits",
          describe_bytes(needed.total() + on_host - needed.activations), describe_bytes(needed.activations)));
  return plan;
}

std::string note_on_unpacking(const RunPlan& plan) {
  const std::unique_ptr<LanguageModel> model = plan.make_model();
  const LayerFormats formats = qat_formats(*model, plan.run.engine.precision);
  if (formats.empty()) return message("`init` is quantised, so training starts from its dequantised weights");
  int64_t kept = 0;
  std::string format;
  for (const Parameter* weight : model->parameters()) {
    const FixedGrid* grid = kept_grid(*weight, formats);
    if (grid == nullptr) continue;
    format = describe(grid->scales().spec);
    ++kept;
  }
  if (kept == 0)
    return message(
        "`init` is packed in another format than that of `precision`, or with reordered inputs, so its "
        "dequantised weights are rounded again");
  return message(
      "{} of {} start as they are packed in `init`, and keep its scales in place of the preset's: {}{}", kept,
      counted(std::ssize(formats), "layer"), format,
      kept < std::ssize(formats)
          ? with_settings(". The others are rounded by the preset, unless `exclude` names them")
          : "");
}

// Escapes the text as JSON does, so that it stays on one line, and drops its middle if it is long.
std::string excerpt(const std::string& text) {
  constexpr int64_t kEnd = 100;
  const std::vector<std::string_view> all = jinja::characters_of(text);
  const std::string quoted = to_text(
      std::ssize(all) <= 2 * kEnd ? text
                                  : fmt::format("{}…{}", fmt::join(all.begin(), all.begin() + kEnd, ""),
                                                fmt::join(all.end() - kEnd, all.end(), "")));
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace

TextInputs::TextInputs(const TrainConfig& config, const World& world, Device device,
                       const Feedback& feedback) {
  if (config.has_init()) init = open_model(config.init(), world.is_first());
  const RunPlan plan = plan_that_fits(config, world, device, init);
  if (init && init->is_quantized() && !plan.lora && !plan.draft) {
    require(plan.teacher || plan.run.engine.precision.is_qat(),
            "`init` {} is quantised, so its weights cannot be trained; add `lora.rank` RANK, `teacher` DIR "
            "or a qat `precision`, or start from the model before quantising",
            config.init());
    feedback.note(note_on_unpacking(plan));
  }
  if (!init) init = plan.folder;

  // The ranks open the data together, so they must first agree on how much there is to open.
  require_same_on_all_ranks(world, {{"--val-data", config.val_data().empty() ? "not given" : "given"}});
  DataOpener opener(config, plan.model.vocab, init ? &*init : nullptr, world, feedback);
  training = opener.data();
  if (config.val_data().empty()) {
    std::tie(training, validation) = training.split();
  } else {
    validation = opener.val_data();
  }
  opener.note_idle_settings();
  text = opener.text_format();
  // The first release recorded only the samples under "--data" and "--val-data", so the full checksums have
  // other names.
  fingerprints = {{"--data", training.fingerprint()},
                  {"--val-data", validation.fingerprint()},
                  {"the whole of --data", training.checksum()},
                  {"the whole of --val-data", validation.checksum()},
                  {"--init", config.has_init() ? fingerprint_of_weights(config.init()) : "not given"}};
  fingerprints.emplace(fingerprints.begin(), "--teacher",
                       config.has_teacher() ? fingerprint_of_weights(config.teacher()) : "not given");
}

bool TextInputs::depends_on(std::string_view field, const TrainConfig& config) {
  constexpr auto kOfData = std::to_array<std::string_view>(
      {"data", "val_data", "data_format", "text_field", "token_bytes", "data_weights", "loss_on", "documents",
       "cache_dir", "init", "teacher", "tokenizer", "vocab"});
  // The folder that stands for a tokenizer holds the new model's shape too.
  constexpr auto kOfModel =
      std::to_array<std::string_view>({"arch", "layers", "heads", "kv_heads", "width", "mlp_width", "context",
                                       "tied_head", "sliding_window", "experts", "active_experts"});
  return std::ranges::count(kOfData, field) > 0 ||
         (config.has_tokenizer() && std::ranges::count(kOfModel, field) > 0);
}

TextTask::TextTask(TrainConfig config, const TextInputs& inputs, const World& world, Device device)
    : config_(std::move(config)),
      inputs_(inputs),
      plan_(plan_that_fits(config_, world, device, inputs.init)),
      samples_(inputs.training, plan_.windows),
      validation_(batches_in_order(inputs.validation, plan_.windows.batch,
                                   {plan_.windows.context, config_.eval_tokens()})),
      model_(plan_.draft ? nullptr : plan_.make_model()) {
  if (plan_.draft && plan_.folder) {
    DraftConfig draft = *plan_.draft;
    if (!draft.vocabulary.empty())
      draft.vocabulary = commonest_tokens(samples_, plan_.model.vocab, draft.classes());
    draft_ =
        std::make_unique<DraftTraining>(draft, *plan_.folder, device, plan_.run.engine.precision.compute);
  }
  if (plan_.teacher) teacher_.emplace(*plan_.teacher, device, plan_.run.engine.precision.compute);
  if (!config_.has_epochs()) return;
  const double samples = config_.epochs() * static_cast<double>(samples_.per_epoch());
  config_.set_steps(
      std::llround(std::min(std::ceil(samples / static_cast<double>(config_.batch())), 0x1p53)));
  config_.clear_epochs();
  plan_ = plan_that_fits(config_, world, device, inputs.init);
}

Loss TextTask::loss(const Batch& batch) {
  if (draft_) return draft_->loss(batch);
  // A pipeline's earlier stages never reach the loss, and so need no teacher.
  const StageCall* stage = current_context().stage;
  if (!teacher_ || (stage != nullptr && !stage->is_last())) return next_token_loss(*model_, batch);
  // The teacher goes first, so that its activations are gone before the student's are saved.
  const Logits taught = (*teacher_)(batch);
  return kl_divergence((*model_)(batch.inputs, sequences_of(batch)), taught, batch.targets);
}

RunSettings TextTask::settings() {
  RunSettings all = plan_.settings(config_);
  all.insert(all.end(), inputs_.fingerprints.begin(), inputs_.fingerprints.end());
  std::ranges::copy(sampling_settings(inputs_.training), std::back_inserter(all));
  std::string records;
  for (const Packing* packing : samples_.packings())
    records += fmt::format("{} with checksum {:016x} ", packing->records(), packing->checksum());
  all.emplace_back("the packing of --data", records.empty() ? "none" : records);
  if (draft_) {
    const std::vector<int32_t>& tokens = draft_->head().config.vocabulary;
    all.emplace_back("--draft-vocab",
                     fmt::format("{} tokens with checksum {:016x}", draft_->head().config.classes(),
                                 Checksum::of(fmt::to_string(fmt::join(tokens, " ")))));
  }
  // A LoRA checkpoint holds only the adapters, so a resume must check that the base model is the same.
  if (plan_.lora)
    all.emplace_back(kFrozenBase, config_.has_init() ? inputs_.fingerprints.back().second : "random");
  return all;
}

std::string TextTask::locate(int64_t sample) {
  const auto [corpus, starts] = samples_.origin_of(sample);
  const int64_t start = starts[0];
  std::string place = corpus.locate(start);
  for (size_t other = 1; other < std::min<size_t>(starts.size(), 4); ++other)
    place += " and " + corpus.locate(starts[other]);
  if (starts.size() > 4) place += fmt::format(" and {} more", starts.size() - 4);
  if (starts.size() > 1 || !plan_.folder || !plan_.folder->has_tokenizer()) return place;
  // A token's number is hard to find in a text, so quote the words too.
  if (!tokenizer_) tokenizer_ = plan_.folder->tokenizer();
  std::vector<int32_t> tokens(std::min({plan_.windows.context, corpus.size() - start, int64_t{12}}));
  corpus.read(start, tokens);
  return fmt::format("{}, {}", place, to_text(tokenizer_->decode(tokens)));
}

void TextTask::save(const World& world, const std::filesystem::path& run) {
  if (draft_ && plan_.folder)
    return save_draft_head(world, draft_->head(), RunFolder::draft_in(run), plan_.folder->stored_dtype());
  if (plan_.lora) save_adapter(world, *model_, RunFolder::adapter_in(run), config_.init());
  SaveOptions options{.unpack = true};
  if (plan_.folder) options.extras = plan_.folder->extras();
  if (inputs_.training.contents.counts.chats > 0 && inputs_.text.chat_templates.empty())
    options.extras.files[kChatTemplateFile] = ChatTemplate::plain_source(inputs_.text);
  options.qat_formats = qat_formats(*model_, plan_.run.engine.precision);
  save_model(world, *model_, RunFolder::model_in(run), options);
}

std::string TextTask::describe_model() const {
  const std::string head =
      !draft_ ? ""
              : fmt::format("{} head of {} parameters, for a frozen ", name_of(draft_->head().config.kind),
                            with_commas(draft_->head().parameter_count()));
  return head + describe_shape(plan_.model, plan_.windows.context);
}

std::string TextTask::describe_adapters() const {
  int64_t trained = 0, packed = 0, packed_bytes = 0;
  for (const Parameter* parameter : model_->parameters()) {
    if (!parameter->is_frozen()) trained += parameter->shape().elements();
    const ParameterStorage& storage = ParameterStorage::of(*parameter);
    if (!parameter->is_packed() || storage.is_gathered_per_use() || !storage.is_here()) continue;
    packed += parameter->local_shape().elements();
    packed_bytes += ParameterStorage::of(*parameter).packed()->bytes();
  }
  return fmt::format("rank {}, {} trained parameters{}", plan_.lora->rank, with_commas(trained),
                     packed == 0
                         ? ""
                         : fmt::format("; the frozen linear weights take {:.3f} bits each",
                                       8 * static_cast<double>(packed_bytes) / static_cast<double>(packed)));
}

std::string TextTask::describe_data() const {
  std::string text = fmt::format("{} {} to train on, {} held out", with_commas(inputs_.training.size()),
                                 inputs_.training.units(), with_commas(inputs_.validation.size()));
  for (const Packing* packing : samples_.packings()) {
    text += fmt::format("; {}{} packed into {}, with {:.1f}% padding", counted(packing->records(), "record"),
                        inputs_.training.sources.size() > 1 ? " of " + packing->name() : "",
                        counted(packing->rows(), "sequence"), 100 * packing->padding());
  }
  return text;
}

std::string TextTask::describe_sample() const {
  if (inputs_.training.contents.counts.records == 0) return {};
  // In a mixture, a chat is the sample that is worth checking.
  const Batch first = samples_.from_sample(0);
  const auto is_chat = [&](int64_t row) { return first.targets.slice(row, 1).ints()[0] == kIgnoredTarget; };
  int64_t row = 0;
  while (row < first.samples() && !is_chat(row)) ++row;
  const Batch batch = first.slice(row % first.samples(), 1);
  const Tensor starts = sequences_of(batch).document_starts;
  const int64_t length = starts.defined() ? std::ranges::count(starts.ints(), 0) : batch.inputs.elements();
  const std::span inputs = batch.inputs.ints(), targets = batch.targets.ints();
  std::string text;
  std::vector<int32_t> stretch{inputs[0]};
  bool are_targets = false;
  const auto show = [&] {
    const std::string shown = excerpt(inputs_.text.tokenizer.decode_continuation(std::exchange(stretch, {})));
    text += are_targets ? "«" + shown + "»" : shown;
    are_targets = !are_targets;
  };
  for (int64_t at = 0; at < length && text.size() < 1000; ++at) {
    if ((targets[at] != kIgnoredTarget) != are_targets) show();
    // The last token is only among the targets.
    if (are_targets || at + 1 < length) stretch.push_back(are_targets ? targets[at] : inputs[at + 1]);
  }
  show();
  return text;
}

std::vector<std::string> TextTask::notes_on_data() const {
  std::vector<std::string> notes;
  for (const Packing* packing : samples_.packings())
    std::ranges::copy(packing->notes(), std::back_inserter(notes));
  notes.insert(notes.end(), validation_.notes.begin(), validation_.notes.end());
  return notes;
}

std::string TextTask::describe_attention(Device device) const {
  const Heads heads = plan_.model.attention_heads();
  const EngineOptions& engine = plan_.run.engine;
  const int64_t parts = engine.layout.tensor_parallel * engine.layout.context_parallel;
  AttentionOptions options = layer_spec(plan_.model, 0).attention;
  options.document_starts = sequences_of(blank_batch(1, 1, inputs_.training.has_packed())).document_starts;
  return kernels::attention_path(
      {plan_.workload().pass(), plan_.windows.context}, engine.precision.compute,
      attention_spec({heads.queries / parts, std::max<int64_t>(heads.keys / parts, 1), heads.size}, options),
      device);
}

std::vector<std::pair<std::string, std::string>> TextTask::describe() {
  std::string files;
  for (int index = 0; index < std::min(config_.data_size(), 3); ++index)
    files += (index > 0 ? ", " : "") + std::filesystem::path(config_.data(index)).filename().native();
  if (config_.data_size() > 3) files += fmt::format(" and {} more", config_.data_size() - 3);
  const OptimizerOptions& optimizer = plan_.run.engine.optimizer;
  const std::string schedule = lower_case(config_.schedule());
  return {
      {"Model", describe_model()},
      {"Data", files + ": " + describe_data()},
      {"Training",
       fmt::format("{} of {}; {}AdamW with β {} and {}{}, weight decay {}, clipping at {}; a rate of {} "
                   "after {} of warm-up{}{}",
                   counted(config_.steps(), "step"), counted(config_.batch(), "sequence"),
                   optimizer.rule == "muon" ? "Muon, and for the rest " : "", config_.beta1(),
                   config_.beta2(), optimizer.state == OptimizerState::lean ? ", in lean state" : "",
                   config_.weight_decay(), config_.clip(), config_.lr(), counted(config_.warmup(), "step"),
                   schedule == "constant" ? ""
                                          : fmt::format(", then a {} decay to {}", schedule,
                                                        std::min(config_.min_lr(), config_.lr())),
                   config_.z_loss() > 0 ? fmt::format("; a z-loss of {}", config_.z_loss()) : "")}};
}

}  // namespace mantissa
