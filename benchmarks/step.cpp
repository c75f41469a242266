// Measures the tokens per second and peak memory of a large model's training step, or profiles the step.
// Unlike `mantissa train`, it needs no data and saves nothing.

#include <fmt/ranges.h>

#include <chrono>
#include <optional>

#include "analysis/step_profile.h"
#include "benchmarks/reference_models.h"
#include "core/check.h"
#include "models/transformer.h"
#include "train/engine.h"

namespace mantissa {
namespace {

constexpr const char* kUsage =
    "usage: mantissa_step MODEL PRECISION MICRO_BATCH [--shard STAGE] [--bf16-wire] [--no-epilogues]\n"
    "         [--passes N] [--profile] [--estimates FILE, from gpu-budgets --json]";

struct Task {
  explicit Task(std::span<char*> words) {
    require(words.size() >= 3, "{}", kUsage);
    model = &reference_model(words[0]);
    options.precision = Precision(words[1]);
    options.micro_batch = std::stoll(words[2]);
    require(options.micro_batch >= 1, "MICRO_BATCH must be at least 1, not {}", options.micro_batch);
    for (size_t at = 3; at < words.size(); ++at) {
      const std::string_view flag = words[at];
      const bool has_value = at + 1 < words.size();
      if (flag == "--shard" && has_value) {
        options.layout.shard = shard_named(words[++at]);
      } else if (flag == "--passes" && has_value) {
        passes = std::stoll(words[++at]);
        require(passes >= 1, "--passes must be at least 1, not {}", passes);
      } else if (flag == "--estimates" && has_value) {
        estimates = read_json_object(words[++at]);
      } else if (flag == "--bf16-wire") {
        options.layout.gradient_wire = DType::bf16;
      } else if (flag == "--no-epilogues") {
        options.precision.gemm_epilogues = false;
      } else {
        require(flag == "--profile", "{}", kUsage);
        profile = true;
      }
    }
  }

  // The estimated time of one span of the profile, or of the whole step if `span` is empty.
  std::string estimated_ms(const std::optional<std::string>& span) const {
    const Json::json_pointer run =
        Json::json_pointer("/runs") / fmt::format("{}/{}", model->name, options.precision.name);
    const Json::json_pointer seconds = (span ? run / "spans" / *span : run) / "seconds";
    return estimates.contains(seconds) ? fmt::format("{:.2f}", 1e3 * estimates[seconds].get<double>()) : "";
  }

  const ReferenceModel* model = nullptr;
  EngineOptions options{.optimizer = {.lr = 1e-5}};
  int64_t passes = 0;  // in a step, or 0 for as many as the model's step takes
  bool profile = false;
  Json estimates = Json::object();
};

void print_profile(const Json& summary, const Task& task) {
  const auto table = analysis::profile_table(summary);
  fmt::print("| {} | estimated ms |\n|---|---|---|---|---|---|---|\n", fmt::join(table[0], " | "));
  for (const auto& row : std::span(table).subspan(1))
    fmt::print("| {} | {} |\n", fmt::join(row, " | "), task.estimated_ms(row[0]));
  fmt::print("| the step | | {:.2f} | | | | {} |\n", summary["step_ms"].get<double>(), task.estimated_ms({}));
}

void measure(const Task& task) {
  const ReferenceModel& size = *task.model;
  const World world;
  Transformer model(size.config);
  Engine engine(world, model, task.options);
  const LossFunction loss = [&](const Batch& b) { return cross_entropy(model(b.inputs), b.targets); };
  const auto run = [&](const Batch& batch, int count) {
    while (--count > 0) engine.step(batch, loss);
    require(engine.step(batch, loss).skipped_steps() == 0, "a step was skipped, which takes less time");
  };
  // Warm up with short steps, which load the libraries and allocate memory just as full steps do.
  const int64_t pass_samples = task.options.micro_batch * world.size();
  run(size.random_batch(2 * pass_samples), 3);
  const Batch batch =
      size.random_batch(task.passes > 0 ? task.passes * pass_samples : size.samples(pass_samples));
  if (task.profile) {
    analysis::StepProfile profile;
    profile.add([&] { run(batch, 1); });
    if (world.is_first())
      print_profile(profile.summary(engine.device(), task.options.precision.compute), task);
    return;
  }
  const auto start = std::chrono::steady_clock::now();
  run(batch, size.timed_steps);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (world.is_first())
    fmt::print("{:.0f} {}\n", static_cast<double>(batch.inputs.elements() * size.timed_steps) / seconds,
               memory_use(engine.device()).peak_bytes);
}

}  // namespace
}  // namespace mantissa

int main(int argc, char** argv) try {
  mantissa::measure(mantissa::Task(std::span(argv, argc).subspan(1)));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
