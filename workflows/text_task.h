#pragma once

#include "data/samples.h"
#include "workflows/draft_training.h"
#include "workflows/inputs.h"
#include "workflows/run_plan.h"
#include "workflows/teacher.h"

namespace mantissa {

// A config's model folder and data, opened and checked against the machine's memory. A comparison's runs
// share them, so all of them see the same files.
struct TextInputs {
  TextInputs(const TrainConfig& config, const World& world, Device device, const Feedback& feedback);

  // Whether a field of the config can change what is opened.
  static bool depends_on(std::string_view field, const TrainConfig& config);

  std::optional<ModelFolder> init;  // of `init`, or the one that stands for `tokenizer`
  Dataset training, validation;
  TextFormat text;
  RunSettings fingerprints;
};

// Trains the built-in language model or a draft head on its data, as a config says. The inputs must outlive
// the task.
class TextTask final : public TrainingTask {
 public:
  TextTask(TrainConfig config, const TextInputs& inputs, const World& world, Device device);

  const RunPlan& plan() const { return plan_; }
  // The config, with the steps in place of any epochs.
  const TrainConfig& resolved_config() const { return config_; }

  Module& model() override { return draft_ ? static_cast<Module&>(draft_->head()) : *model_; }
  Batch batch_from(int64_t sample) override { return prepared(samples_.from_sample(sample)); }
  int64_t batch_size() override { return plan_.windows.batch; }
  Batch samples_from(int64_t sample, int64_t count) override {
    return prepared(samples_.from_sample(sample, count));
  }
  Loss loss(const Batch& batch) override;
  Batches validation() override {
    return {validation_.batches.count,
            [this](int64_t index) { return prepared(validation_.batches.at(index)); }};
  }
  RunSettings settings() override;
  std::vector<std::pair<std::string, std::string>> describe() override;
  std::string locate(int64_t sample) override;
  void save(const World& world, const std::filesystem::path& run) override;
  std::string config() override { return config_to_repeat(config_); }

  std::string describe_model() const;
  std::string describe_adapters() const;
  std::string describe_data() const;
  // A record of the run's first batch, with its targets in «». It is empty for plain text and token files.
  std::string describe_sample() const;
  std::vector<std::string> notes_on_data() const;
  // Says how attention will run. On a GPU this also loads the libraries, and so exposes any problem with
  // them.
  std::string describe_attention(Device device) const;

 private:
  Batch prepared(const Batch& batch) const { return draft_ ? draft_->prepared(batch) : batch; }

  TrainConfig config_;
  const TextInputs& inputs_;
  RunPlan plan_;
  TrainingSamples samples_;
  MeasuredBatches validation_;
  std::unique_ptr<LanguageModel> model_;
  std::optional<Teacher> teacher_;
  std::unique_ptr<DraftTraining> draft_;  // if set, there is no `model_`
  std::optional<Tokenizer> tokenizer_;    // loaded for the first spike
};

}  // namespace mantissa
