#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace mantissa {

// A learning rate for each step, counted from 1. Skipped steps count too.
class Schedule {
 public:
  Schedule(double constant) : rate_([constant](int64_t /*step*/) { return constant; }) {}
  // `steps` is the length of the run, or 0 if that is not known.
  explicit Schedule(std::function<double(int64_t step)> rate, int64_t steps = 0)
      : rate_(std::move(rate)), steps_(steps) {}

  double operator()(int64_t step) const { return rate_(step); }
  int64_t steps() const { return steps_; }

 private:
  std::function<double(int64_t)> rate_;
  int64_t steps_ = 0;
};

struct CosineOptions {
  int64_t warmup = 100;
  double min_lr = 1e-4;   // capped at the peak rate
  double cooldown = 0.2;  // the share of the steps in which `wsd` decays
};
using ScheduleOptions = CosineOptions;

// A linear warm-up to `peak` at step `warmup`, then a cosine decay to `min_lr` at step `steps`.
Schedule cosine(double peak, int64_t steps, const CosineOptions& options = {});
// The same warm-up, followed by the decay of that name: cosine, linear, wsd or constant. `wsd` holds the peak
// until its cool-down, and then falls as 1 − √f, where f runs from 0 to 1 (Hägele and others, 2024).
Schedule schedule_named(std::string_view name, double peak, int64_t steps,
                        const ScheduleOptions& options = {});

// `lean` holds each moment in a byte, and each master weight as its 16-bit rounding and one more byte.
enum class OptimizerState : uint8_t { fp32, lean };

// Parameters that train with settings of their own.
struct ParameterGroup {
  // Shell patterns for the parameters' names, such as "blocks.*.bias". Each must match a trained parameter.
  std::vector<std::string> patterns;
  double lr_scale = 1;  // multiplies the schedule's rate
  // If set, it replaces the optimiser's weight decay, and applies to biases and gains too.
  std::optional<double> weight_decay{};
  // If set, it replaces the optimiser's rule. "muon" then takes every matrix of the group.
  std::string rule{};
};

// By default, AdamW as in PyTorch. Weight decay applies only to parameters with two or more axes.
struct OptimizerOptions {
  Schedule lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double epsilon = 1e-8;
  double weight_decay = 0.1;
  double clip = 1;  // the limit on the global gradient norm; 0 turns clipping off
  // A parameter belongs to the first group that matches it. One that matches none takes the settings above.
  std::vector<ParameterGroup> groups{};
  // "adamw", or "muon" for the linear layers' weights and AdamW for the rest. Muon's updates are scaled to
  // the size of AdamW's, so both share `lr` and `weight_decay`.
  std::string rule = "adamw";
  OptimizerState state = OptimizerState::fp32;
  double muon_momentum = 0.95;

  void validate() const;
};

// A step that overflows is skipped and halves the scale; `growth_interval` clean steps in a row double it.
struct LossScaleOptions {
  float initial = 0x1p16F;
  float min = 1;
  float max = 0x1p24F;
  int32_t growth_interval = 2000;

  void validate() const;
};

}  // namespace mantissa
