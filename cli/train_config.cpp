#include "cli/train_config.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "core/check.h"
#include "core/named_table.h"
#include "core/text.h"
#include "kernels/threads.h"

namespace mantissa::cli {
namespace {

namespace protobuf = google::protobuf;
using Field = protobuf::FieldDescriptor;

struct FieldHelp {
  const char* group;
  const char* field;
  const char* value_name;
  const char* help;
};

constexpr const char* kModel = "Model";
constexpr const char* kSpikes = "Spikes";
constexpr const char* kComparison = "Comparison";

constexpr auto kHelp = std::to_array<FieldHelp>({
    {"Data", "data", "PATH...",
     "files or folders of text, records (.jsonl, .json, .csv, .tsv, .parquet) or tokens (.bin, .ds, .npy)"},
    {"Data", "val_data", "PATH...", "validation data (default: the last 10% of --data)"},
    {"Data", "data_format", "KIND", "auto, text, records or tokens; all but auto override the files' names"},
    {"Data", "text_field", "NAME",
     "the field or column that holds a document (default: a chat's fields, or text)"},
    {"Data", "token_bytes", "N", "2 or 4, the width of ids that no header or index describes"},
    {"Data", "data_weights", "A,B,...", "each --data path's share of the samples (default: by size)"},
    {"Data", "loss_on", "TOKENS",
     "assistant or all: which tokens of a chat are targets (default: assistant)"},
    {"Data", "documents", "HOW", "apart or joined (default: apart for records, joined for token files)"},
    {"Data", "cache_dir", "DIR", "where tokenised data is kept (default: ~/.cache/mantissa)"},
    {"Data", "tokenizer", "DIR", "a new model takes this folder's tokenizer, vocabulary and chat template"},
    {"Data", "init", "DIR", "start from a Hugging Face model folder or a checkpoint"},
    {kModel, "arch", "NAME", "gpt2, llama, qwen2, qwen3, gemma3, mistral, phi3 or smollm3"},
    {kModel, "layers", "N", "blocks"},
    {kModel, "heads", "N", "attention heads"},
    {kModel, "kv_heads", "N", "Llama's key and value heads (default: --heads)"},
    {kModel, "width", "N", "width of the residual stream"},
    {kModel, "mlp_width", "N", "width inside the MLP (default: 4 x width; for Llama about 8/3 x)"},
    {kModel, "context", "N", "tokens in a sequence; with --init, the model's or fewer"},
    {kModel, "vocab", "N", "size of the vocabulary"},
    {kModel, "tied_head", "BOOL",
     "share the head with the embedding (default: for GPT-2, Gemma 3 and SmolLM3)"},
    {kModel, "sliding_window", "N", "the most tokens that a sliding layer attends to (default: all)"},
    {kModel, "experts", "N", "make each MLP a mixture of N experts, each of --mlp-width"},
    {kModel, "active_experts", "K", "how many of them a token takes (default: 2)"},
    {"Optimiser", "dropout", "P", "on the embeddings and each residual branch"},
    {"Precision", "precision", "NAME", "a preset, which `mantissa formats` lists, or a recipe of --config"},
    {"Precision", "scale_rule", "RULE", "floor, ceil or nearest, for MX formats (default: the preset's)"},
    {"Precision", "group_size", "N",
     "weights that share an integer format's scale; 0 for a row (default: the format's)"},
    {"Precision", "qat_start", "N", "the first step in which a qat preset rounds (default: 1)"},
    {"Precision", "exclude", "PATTERN...", "linear layers to keep in 16 bits, such as 'blocks.0.*'"},
    {"Precision", "loss_scale", "X", "fp16's first loss scale"},
    {"Precision", "loss_scale_interval", "N", "clean steps after which the loss scale doubles"},
    {"Precision", "max_skips", "N", "stop after this many non-finite steps in a row"},
    {"Fine-tuning", "lora", "RANK", "freeze the model, and train low-rank adapters"},
    {"Fine-tuning", "qlora", "",
     "the same on a base that is held in NF4; the rank is 16 unless --lora gives one"},
    {"Fine-tuning", "lora_alpha", "X", "adapters are scaled by X / rank (default: twice the rank)"},
    {"Fine-tuning", "lora_layers", "PATTERN...",
     "linear layers to adapt, such as '*.qkv' (default: all in the blocks)"},
    {"Fine-tuning", "teacher", "DIR", "distil: the loss is the KL divergence from this model's predictions"},
    {"Fine-tuning", "keep_zeros", "", "weights that are zero stay so, which holds a pruned model's mask"},
    {"Drafting", "draft_head", "KIND",
     "medusa, eagle or eagle3: train such a head for the frozen model of --init"},
    {"Drafting", "draft_depth", "N",
     "Medusa's heads, or the steps that EAGLE's training unrolls (default: 5, 1, and 7 for eagle3)"},
    {"Drafting", "draft_vocab", "N",
     "medusa and eagle3 guess only among the N commonest tokens (default: 16384)"},
    {"Optimiser", "batch", "N", "sequences in a step, over all ranks"},
    {"Optimiser", "micro_batch", "N",
     "most sequences in one pass on one rank (default: all of its share, or in a pipeline a part)"},
    {"Optimiser", "steps", "N", "optimiser steps"},
    {"Optimiser", "epochs", "X", "passes over the data, which sets the steps"},
    {"Optimiser", "optimizer", "NAME",
     "adamw, or muon for the linear layers' weights; both take the same --lr"},
    {"Optimiser", "optimizer_state", "KIND",
     "fp32, or lean for masters and moments in 8 bits beside the 16-bit weights"},
    {"Optimiser", "schedule", "NAME",
     "cosine, linear, wsd or constant: what the rate does after the warm-up"},
    {"Optimiser", "lr", "X", "peak learning rate"},
    {"Optimiser", "min_lr", "X", "learning rate of the last step, at most --lr"},
    {"Optimiser", "warmup", "N", "steps of linear warm-up"},
    {"Optimiser", "cooldown", "SHARE", "the share of the steps in which wsd decays"},
    {"Optimiser", "beta1", "X", "decay of AdamW's mean"},
    {"Optimiser", "beta2", "X", "decay of AdamW's mean square"},
    {"Optimiser", "muon_momentum", "X", "decay of Muon's mean"},
    {"Optimiser", "z_loss", "X", "also train against X times the logits' squared log-sum-exp; 1e-4 is usual"},
    {"Optimiser", "balance_loss", "X", "weight of the loss that loads the experts evenly"},
    {"Optimiser", "weight_decay", "X", "on matrices only"},
    {"Optimiser", "clip", "X", "largest gradient norm; 0 for no limit"},
    {"Optimiser", "seed", "N", "of the weights, the data order and all noise"},
    {"Layout", "shard", "STAGE", "none, optimizer, gradients or full: ZeRO's stages 0 to 3"},
    {"Layout", "shard_group", "N",
     "shard over N data- or context-parallel ranks, and copy across such groups (default: all)"},
    {"Layout", "tensor_parallel", "N", "ranks that split each attention and MLP"},
    {"Layout", "sequence_parallel", "",
     "those ranks also split the residual stream by token, and the head by vocabulary"},
    {"Layout", "pipeline_parallel", "N", "ranks that each hold a stage of consecutive blocks"},
    {"Layout", "virtual_stages", "N", "shorter stages on each of those ranks, which interleave"},
    {"Layout", "context_parallel", "N", "ranks that share each sequence"},
    {"Layout", "expert_parallel", "N", "ranks that share a layer's experts"},
    {"Layout", "recompute", "", "run each block again in backward, instead of keeping its activations"},
    {"Layout", "gradient_wire", "DTYPE", "fp32 or bf16, in which gradients are summed over the ranks"},
    {"Run", "device", "NAME", "auto, cpu or cuda"},
    {"Run", "threads", "N", "per rank (default: the rank's share of the cores)"},
    {"Run", "no_cuda_graph", "", "launch each kernel, where one rank would replay steady steps as a graph"},
    {"Run", "timeout", "SECONDS", "the longest wait for another rank"},
    {"Run", "eval_every", "N", "validate every N steps; 0 for only at the end"},
    {"Run", "eval_tokens", "N", "most tokens to validate on; 0 for all"},
    {"Run", "save_every", "N", "save a checkpoint every N steps and at the end; 0 for only on a signal"},
    {"Run", "keep", "N", "checkpoints to keep"},
    {"Run", "keep_every", "N", "never remove a checkpoint whose step is a multiple of N"},
    {"Run", "blocking_saves", "",
     "pause until each checkpoint is written, which needs no copy of it in memory"},
    {"Run", "out", "DIR", "where the results go (default: the next free runs/NNN)"},
    {"Run", "report", "", "sample what rounding does, and write report.html"},
    {kSpikes, "monitor", "N", "log each layer's norms, maxima and rounding every N steps"},
    {kSpikes, "on_spike", "ACTION", "warn, or rollback to a checkpoint and leave out the batches since"},
    {kSpikes, "max_rollbacks", "N", "the most rollbacks in a run"},
    {kSpikes, "save_operands", "", "save the GEMM operands of a step that spikes, as safetensors"},
    {kSpikes, "from_step", "N",
     "with --resume, go back to that step's checkpoint, and set aside what came after"},
    {kSpikes, "skip_batches", "K", "with --from-step, leave out the next K batches"},
    {kComparison, "precisions", "A,B,...",
     "presets, or recipes of --config; compare's first is the baseline"},
    {kComparison, "seeds", "N",
     "run each with N seeds (default: 3); with --until-interval, at most N (default: 64)"},
    {kComparison, "first_seed", "N",
     "the first of the seeds (default: 1), to keep those for tuning and for reporting apart"},
    {kComparison, "until_interval", "POINTS",
     "add seeds, from 8 on, until every gap's interval is within ± POINTS"},
    {kComparison, "vary", "FLAG=VALUES...",
     "also compare over a flag's values, such as lr=1e-3,3e-3; may be repeated"},
    {kComparison, "token_cost", "",
     "also train the baseline for half and twice the steps, to give each gap in tokens"},
    {kComparison, "jobs", "N", "runs side by side, each on its share of the ranks or cores (default: 1)"},
    {kComparison, "within", "PERCENT",
     "judge each gap by this bound; exits with 2 if one is outside, or else 3 if one is undecided"},
});

const Field& field_of(const FieldHelp& row) { return *TrainConfig::descriptor()->FindFieldByName(row.field); }

void set_field(TrainConfig& config, const Field& field, const std::string& flag, const std::string& text) {
  const protobuf::Reflection& fields = *TrainConfig::GetReflection();
  if (field.is_repeated()) {
    return field.cpp_type() == Field::CPPTYPE_DOUBLE
               ? fields.AddDouble(&config, &field, parse_number<double>(flag, text))
               : fields.AddString(&config, &field, text);
  }
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT64: return fields.SetInt64(&config, &field, parse_number<int64_t>(flag, text));
    case Field::CPPTYPE_UINT64: return fields.SetUInt64(&config, &field, parse_number<uint64_t>(flag, text));
    case Field::CPPTYPE_DOUBLE: return fields.SetDouble(&config, &field, parse_number<double>(flag, text));
    case Field::CPPTYPE_BOOL:
      require(lower_case(text) == "true" || lower_case(text) == "false", "{} takes true or false, not '{}'",
              flag, text);
      return fields.SetBool(&config, &field, lower_case(text) == "true");
    default: return fields.SetString(&config, &field, text);
  }
}

std::vector<std::string> items_of(const std::string& flag, const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream >> std::ws, item, ',');)
    items.push_back(item.erase(item.find_last_not_of(' ') + 1));
  require(std::ranges::count(items, "") == 0, "{} has an empty item in '{}'", flag, list);
  return items;
}

// The field of a flag that --vary names, with or without its dashes.
const FieldHelp& varied_field(std::string name) {
  name.erase(0, name.find_first_not_of("- ")).erase(name.find_last_not_of(' ') + 1);
  std::ranges::replace(name, '-', '_');
  const auto* row = std::ranges::find(kHelp, lower_case(name), &FieldHelp::field);
  require(row != kHelp.end() && std::string_view(row->group) != kComparison,
          "--vary '{}' is not a flag of `mantissa train` that a config can set", name);
  const std::string_view field = row->field;
  require(field != "precision" && field != "seed", "--vary takes no --{0}; give those as --{0}s", field);
  constexpr auto kShared =
      std::to_array<std::string_view>({"out", "device", "threads", "timeout", "from_step", "skip_batches"});
  require(std::ranges::count(kShared, field) == 0, "--vary takes no {}, which all runs of a comparison share",
          flag_for_setting(field));
  return *row;
}

}  // namespace

Flag config_flag(std::string_view field_name, TrainConfig& given) {
  const FieldHelp& row = *std::ranges::find(kHelp, field_name, &FieldHelp::field);
  const Field& field = field_of(row);
  const std::string name = flag_for_setting(row.field);
  if (*row.value_name == '\0') {
    return {name,
            Flag::Takes::nothing,
            "",
            row.help,
            [&given, &field, name](const auto& /*none*/) { set_field(given, field, name, "true"); },
            row.group};
  }
  const bool has_commas = std::string_view(row.value_name).find(',') != std::string_view::npos;
  const auto receive = [&given, &field, name, has_commas](const std::vector<std::string>& values) {
    for (const std::string& value : values) {
      for (const std::string& item : has_commas ? items_of(name, value) : std::vector{value})
        set_field(given, field, name, item);
    }
  };
  return {
      name,
      field.is_repeated() ? Flag::Takes::many : Flag::Takes::one,
      row.value_name,
      field.has_default_value() ? fmt::format("{} (default: {})", row.help, text_of({}, field)) : row.help,
      receive,
      row.group};
}

std::vector<Flag> train_flags(TrainConfig& given) {
  std::vector<Flag> flags;
  for (const FieldHelp& row : kHelp) {
    if (std::string_view(row.group) != kComparison) flags.push_back(config_flag(row.field, given));
  }
  return flags;
}

std::vector<Combination> combinations_of(const TrainConfig& config) {
  constexpr size_t kMostCombinations = 1000;
  std::vector<Combination> all{{{}, config}};
  for (const std::string& list : config.vary()) {
    const size_t equals = list.find('=');
    require(equals != std::string::npos, "--vary takes a flag and its values, such as lr=1e-3,3e-3, not '{}'",
            list);
    const FieldHelp& row = varied_field(list.substr(0, equals));
    const Field& field = field_of(row);
    const std::string flag = flag_for_setting(row.field), name = flag.substr(2);
    require(std::ranges::count(all[0].values, name, &RunSettings::value_type::first) == 0,
            "--vary names {} twice; give its values in one list", flag);
    const std::vector<std::string> items = items_of("--vary " + name, list.substr(equals + 1));
    require(!items.empty(), "--vary {} has no values", name);
    require(all.size() * items.size() <= kMostCombinations, "--vary gives more than {} combinations",
            kMostCombinations);
    for (const Combination& earlier : std::exchange(all, {})) {
      for (const std::string& item : items) {
        TrainConfig given;
        // A name from one of our own lists means the same in any letter case.
        const bool is_ours = !std::string_view(row.value_name).starts_with("PAT") &&
                             row.value_name != std::string_view("DIR") && name != "text-field";
        set_field(given, field, "--vary " + name, is_ours ? lower_case(item) : item);
        Combination next{earlier.values, overridden(earlier.config, given)};
        next.values.emplace_back(name, field.is_repeated() ? item : text_of(given, field));
        require(std::ranges::count(all, next.values, &Combination::values) == 0,
                "--vary {} has the value {} twice", name, item);
        all.push_back(std::move(next));
      }
    }
  }
  return all;
}

void add_data_flags(std::vector<Flag>& flags, TrainConfig& given, const char* group) {
  for (const char* field : {"data", "data_format", "text_field", "token_bytes", "data_weights", "loss_on",
                            "documents", "cache_dir"})
    flags.emplace_back(config_flag(field, given)).group = group;
}

std::optional<Device> device_named(std::string_view name) {
  constexpr auto kDevices = std::to_array<Named<std::optional<Device>>>(
      {{"auto", {}}, {"cpu", Device::cpu}, {"cuda", Device::cuda}});
  return row_named(kDevices, name, "--device").value;
}

Device choose_hardware(const World& world, const TrainConfig& config) {
  if (config.has_threads()) {
    require(config.threads() >= 1 && config.threads() <= kMaxThreads,
            "--threads must be from 1 to {}, not {}", kMaxThreads, config.threads());
    set_thread_count(static_cast<int>(config.threads()));
  }
  return world.choose_device(device_named(config.device()));
}

void add_inference_flags(std::vector<Flag>& flags, std::string& precision, std::string& config_file,
                         TrainConfig& given) {
  flags.push_back(
      flag("--precision", "NAME", "a preset, or a recipe of --config (default: fp32)", precision));
  flags.push_back(
      flag("--config", "FILE", "a training config, for its recipes and the next three flags", config_file));
  for (const char* field : {"scale_rule", "group_size", "exclude", "device", "threads"})
    flags.push_back(config_flag(field, given));
  for (Flag& flag : flags) flag.group = Flag().group;
}

}  // namespace mantissa::cli
