#include <algorithm>
#include <cmath>

#include "analysis/estimates/layout_search.h"
#include "analysis/estimates/memory.h"
#include "analysis/estimates/serving.h"
#include "cli/status.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/gpu.h"
#include "core/json.h"
#include "core/text.h"
#include "kernels/threads.h"
#include "workflows/idle_settings.h"
#include "workflows/run_plan.h"

namespace mantissa::cli {
namespace {

using namespace estimates;

constexpr int64_t kMaxRanks = 1 << 20;

struct Arguments {
  std::string config_file;
  TrainConfig flags;
  std::optional<int64_t> ranks;
  std::string gpu;
  bool json = false;
  bool unneeded = false;
};

// Makes a JSON integer if the number fits one, to match summary.json.
Json whole(double number) { return number < 0x1p63 ? Json(std::llround(number)) : Json(number); }

std::string flags_of(const Workload& work) {
  const Layout& layout = work.layout;
  std::string flags = fmt::format("--shard {}", name_of(layout.shard));
  if (layout.shard_group > 0) flags += fmt::format(" --shard-group {}", layout.shard_group);
  if (layout.tensor_parallel > 1) flags += fmt::format(" --tensor-parallel {}", layout.tensor_parallel);
  if (layout.sequence_parallel) flags += " --sequence-parallel";
  for (const auto& [name, size] : {std::pair("pipeline-parallel", layout.pipeline_parallel),
                                   {"virtual-stages", layout.virtual_stages},
                                   {"context-parallel", layout.context_parallel},
                                   {"expert-parallel", layout.expert_parallel}}) {
    if (size > 1) flags += fmt::format(" --{} {}", name, size);
  }
  if (layout.recompute) flags += " --recompute";
  if (work.micro_batch > 0) flags += fmt::format(" --micro-batch {}", work.micro_batch);
  return flags;
}

Json on_gpu(const Workload& work, const GpuSheet& gpu) {
  const StepTime time = step_time(work, gpu);
  const double tokens = static_cast<double>(work.batch) * static_cast<double>(work.context),
               expected = step_time(work, gpu.sustained()).total();
  return {{"flags", flags_of(work)},
          {"fits", fits(work, gpu)},
          {"peak_bytes_per_rank", whole(training_memory(work, Device::cuda, 1, gpu.capability).total())},
          {"step_ms", time.total() * 1000},
          {"compute_ms", time.compute * 1000},
          {"wire_ms", time.wire * 1000},
          {"bubble_ms", time.bubble * 1000},
          {"tokens_per_s", tokens / time.total()},
          {"expected_step_ms", expected * 1000},
          {"expected_tokens_per_s", tokens / expected}};
}

Json serving_table(const Workload& work, const GpuSheet& gpu) {
  Json rows = Json::array();
  for (const auto& [name, format] : known_formats()) {
    if (format.element.packed() && format.block_scale == BlockScale::none &&
        format.tensor_scale == TensorScale::none)
      continue;  // no model works in an 8-bit or smaller format without scales
    const Serving serving = serving_in(format, work.model, gpu);
    rows.push_back({{"format", name},
                    {"weight_bytes", whole(serving.weight_bytes)},
                    {"kv_cache_bytes_per_sequence",
                     whole(serving.cache_token_bytes * static_cast<double>(work.context))},
                    {"compute_bound_batch",
                     serving.compute_bound_batch ? whole(*serving.compute_bound_batch) : Json()}});
  }
  return rows;
}

Json decoding_advice(const Workload& work, const GpuSheet& gpu) {
  const auto row = [&](const DecodingPass& pass) {
    return Json{
        {"weights", pass.weights},    {"activations", pass.activations},
        {"kv_cache", pass.kv_cache},  {"tokens_per_s", static_cast<double>(work.batch) / pass.seconds},
        {"bytes", whole(pass.bytes)}, {"fits", pass.fits}};
  };
  const std::vector<DecodingPass> passes = decoding_passes(work.model, work.batch, work.context, gpu);
  const std::optional<DecodingPass> best = recommended(passes);
  Json advice{{"batch", work.batch}, {"context", work.context}, {"recommended", best ? row(*best) : Json()}};
  for (const DecodingPass& pass : passes) advice["choices"].push_back(row(pass));
  return advice;
}

void print_advice(const Json& advice) {
  fmt::print("\nDecoding {} of {} each, at the roofline\n", counted(advice["batch"], "sequence"),
             counted(advice["context"], "token"));
  Table table{{"  weights", "activations", "KV cache", "tokens/s", "memory", ""}};
  for (const Json& row : advice["choices"]) {
    table.push_back({"  " + row["weights"].get<std::string>(), row["activations"], row["kv_cache"],
                     with_commas(std::llround(row["tokens_per_s"].get<double>())),
                     describe_bytes(row["bytes"]),
                     row == advice["recommended"] ? "recommended" : (row["fits"] ? "" : "does not fit")});
  }
  print_table(table);
}

Json estimate(const Workload& work, Device device, int threads, const GpuSheet& gpu) {
  const Traffic traffic = traffic_of(work, device);
  const Memory memory = training_memory(work, device, threads, gpu.capability);
  const std::optional<Workload> cheapest = cheapest_layout(work, gpu);
  return {{"estimate", true},
          {"parameters", whole(work.model.parameter_count())},
          {"precision", work.precision.name},
          {"ranks", work.ranks},
          {"device", name_of(device)},
          {"peak_bytes_per_rank", whole(memory.total())},
          {"memory",
           {{"weights", whole(memory.weights)},
            {"masters", whole(memory.masters)},
            {"moments", whole(memory.moments)},
            {"gradients", whole(memory.gradients)},
            {"activations", whole(memory.activations)},
            {"workspace", whole(memory.workspace)}}},
          {"wire_bytes_per_step", whole(traffic.total())},
          {"wire",
           {{"weights", whole(traffic.weights)},
            {"gradients", whole(traffic.gradients + traffic.gradient_copies)},
            {"activations", whole(traffic.all_activations())}}},
          {"gpu", gpu.name},
          {"roofline", on_gpu(work, gpu)},
          {"cheapest", cheapest ? on_gpu(*cheapest, gpu) : Json()},
          {"serving", serving_table(work, gpu)},
          {"decoding", decoding_advice(work, gpu)}};
}

void print_sizes(const Json& sizes, std::initializer_list<const char*> kinds, const Json& total) {
  for (const char* kind : kinds) fmt::print("  {:<12} {:>10}\n", kind, describe_bytes(sizes[kind]));
  fmt::print("  {:<12} {:>10}\n", "total", describe_bytes(total));
}

void print_time(const char* heading, const Json& row) {
  const auto number = [&](const char* key) { return row[key].get<double>(); };
  fmt::print("  {:<12} {}\n", heading, row["flags"].get<std::string>());
  fmt::print("  {:<12} {:.2f} ms a step (compute {:.2f}, wire {:.2f}{}), {} tokens/s, {} per rank{}\n", "",
             number("step_ms"), number("compute_ms"), number("wire_ms"),
             number("bubble_ms") > 0 ? fmt::format(", bubble {:.2f}", number("bubble_ms")) : "",
             with_commas(std::llround(number("tokens_per_s"))), describe_bytes(row["peak_bytes_per_rank"]),
             row["fits"] ? "" : ": does not fit");
  fmt::print("  {:<12} expect {:.2f} ms and {} tokens/s at sustained rates\n", "", number("expected_step_ms"),
             with_commas(std::llround(number("expected_tokens_per_s"))));
}

void print(const Json& plan, const Workload& work, const GpuSheet& gpu) {
  fmt::print("All figures are estimates.\n\nmodel      {} in {}\nlayout     {}: {}\n",
             describe_shape(work.model, work.context), work.precision.name, counted(work.ranks, "rank"),
             describe(work.layout, work.ranks));
  fmt::print("\nMemory per rank at its peak, on {}\n", plan["device"].get<std::string>());
  print_sizes(plan["memory"], {"weights", "masters", "moments", "gradients", "activations", "workspace"},
              plan["peak_bytes_per_rank"]);
  fmt::print("  Saving in the background takes another {} on the host.\n",
             describe_bytes(plan["save_buffer_bytes_per_rank"]));
  fmt::print("\nOn the wire, from each rank in each step\n");
  print_sizes(plan["wire"], {"weights", "gradients", "activations"}, plan["wire_bytes_per_step"]);
  fmt::print("\nRoofline on the {}, from dense peaks and {} GPUs to a node; real steps take longer\n",
             gpu.name, kGpusPerNode);
  print_time("as given", plan["roofline"]);
  if (plan["cheapest"].is_null()) {
    fmt::print("  no layout fits; use more --ranks, a larger --gpu or a shorter --context\n");
  } else {
    print_time("cheapest", plan["cheapest"]);
  }
  fmt::print("\nServing on the {}\n  {:<12} {:>10} {:>21} {:>25}\n", gpu.name, "format", "weights",
             "KV cache per sequence", "compute-bound from batch");
  for (const Json& row : plan["serving"]) {
    fmt::print("  {:<12} {:>10} {:>21} {:>25}\n", row["format"].get<std::string>(),
               describe_bytes(row["weight_bytes"]), describe_bytes(row["kv_cache_bytes_per_sequence"]),
               row["compute_bound_batch"].is_null() ? "never" : row["compute_bound_batch"].dump());
  }
  print_advice(plan["decoding"]);
}

void plan(const Arguments& arguments, const World& world) {
  const ConfigFile merged(arguments.config_file, arguments.flags);
  const TrainConfig& config = merged.config();
  merged.locating_errors([&](bool& /*has_started*/) {
    const int64_t ranks = arguments.ranks.value_or(world.size());
    require(ranks >= 1 && ranks <= kMaxRanks, "--ranks must be from 1 to {}, not {}", kMaxRanks, ranks);
    const GpuSheet& gpu = gpu_named(arguments.gpu.empty() ? "h100" : arguments.gpu);
    const Device device =
        device_named(config.device())
            .value_or(arguments.gpu.empty() && cuda::survey().gpus.empty() ? Device::cpu : Device::cuda);
    TrainConfig on_cpu = config;
    on_cpu.set_device("cpu");
    choose_hardware(world, on_cpu);
    const auto threads = static_cast<int>(
        config.has_threads() ? thread_count() : std::max<int64_t>(thread_count() * world.size() / ranks, 1));
    const RunPlan run(config, ranks, device);
    Status(world).notes(notes_on_idle_settings(config, run, {run.run.engine.precision}));
    Status(world).note_idle(config.has_epochs(), "--epochs",
                            "the estimates are for one step, and no data is read");
    if (run.draft)
      Status(world).note(
          "a Llama with a block for each of the draft's steps stands in for the head, so these figures are "
          "rough");
    const Workload work = run.workload();
    if (!world.is_first()) return;
    Json figures = estimate(work, device, threads, gpu);
    // Ranks that hold the same values each save a share of them.
    double saved = 0;
    for (const Workload& own : work.on_critical_ranks()) {
      // Checkpoints hold FP32 values, whatever the form of the state.
      const double held =
          own.frozen ? 3 * training_memory(own, device, threads, gpu.capability).masters
                     : sizeof(float) * own.elements() / own.slices() + own.state_bytes(OptimizerState::fp32);
      const double in_experts = own.layers() * own.expert_elements() / own.elements();
      const double writers = static_cast<double>(own.layout.gradient_ranks(ranks)) /
                             (1 + in_experts * static_cast<double>(own.layout.expert_parallel - 1));
      saved = std::max(saved, held * own.slices() / writers);
    }
    figures["save_buffer_bytes_per_rank"] =
        whole(config.blocking_saves() || config.save_every() == 0 ? 0 : saved);
    arguments.json ? fmt::print("{}\n", to_text(figures)) : print(figures, work, gpu);
  });
}

}  // namespace

Command plan_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector<Flag> flags = train_flags(arguments->flags);
  flags.push_back(
      flag("--config", "FILE", "settings in Protobuf text; flags override them", arguments->config_file));
  flags.push_back(flag("--ranks", "N", "ranks to plan for (default: those of this job)", arguments->ranks));
  flags.push_back(flag(
      "--gpu", "NAME",
      "a100, l40s, h100, h100-hbm2e, h200 or b200 (default: h100 for times, and this machine for memory)",
      arguments->gpu));
  flags.push_back(flag("--json", "print the estimates as JSON", arguments->json));
  for (const char* name : {"--resume", "--allow-changes"})
    flags.push_back(flag(name, "accepted, as train has it", arguments->unneeded));
  return {"plan", "Estimate a run's memory, traffic and time, and find a layout that fits",
          "mantissa plan --arch llama --layers 32 --heads 32 --width 4096 --context 4096 --batch 256 --ranks "
          "64 --gpu h100",
          std::move(flags), [arguments](const World& world) { plan(*arguments, world); }};
}

}  // namespace mantissa::cli
