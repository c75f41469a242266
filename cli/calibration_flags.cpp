#include "cli/calibration_flags.h"

#include "cli/train_config.h"
#include "core/check.h"
#include "core/device_runtime.h"
#include "core/host_device.h"
#include "core/text.h"
#include "workflows/data_settings.h"

namespace mantissa::cli {
namespace {

constexpr int64_t kDefaultContext = 1024, kDefaultTokens = 32768, kTrialTokens = 4096;

// Batches of `count` windows, which start at `first` and then `stride` apart. A window's targets are one
// token later.
Batches windows_of(const Corpus& corpus, int64_t count, int64_t length, int64_t first, int64_t stride,
                   bool has_targets, Device device) {
  const int64_t pass = sequences_per_pass(length, device);
  return {ceil_div(count, pass), [=](int64_t index) {
            const auto read = [&](int64_t shift) {
              Tensor ids = Tensor::empty({std::min(pass, count - index * pass), length}, DType::int32);
              for (int64_t row = 0; row < ids.rows(); ++row)
                corpus.read(first + shift + stride * (index * pass + row), ids.slice(row, 1).ints());
              return ids;
            };
            return Batch{read(0), has_targets ? read(1) : Tensor()};
          }};
}

// `stride` is that of the calibration's windows.
Batches trial_windows(const Corpus& corpus, int64_t length, int64_t stride, Device device) {
  length = std::min(length, corpus.size() - 1);
  if (length == 0) return {0, {}};
  const int64_t first = stride > 2 * length ? length : 0;
  const int64_t step = first > 0 ? stride : length, all = (corpus.size() - 1 - first - length) / step + 1;
  const int64_t count = std::min(all, std::max<int64_t>(kTrialTokens / length, 1));
  return windows_of(corpus, count, length, first, all / count * step, true, device);
}

}  // namespace

void CalibrationFlags::add_to(std::vector<Flag>& flags) {
  add_data_flags(flags, config, "Calibration");
  for (Flag own :
       {flag("--context", "N",
             fmt::format("tokens in a window (default: the model's, up to {})", kDefaultContext), context),
        flag("--calibration-tokens", "N",
             fmt::format("most tokens to take, spread over the data (default: {})", kDefaultTokens),
             tokens)}) {
    own.group = "Calibration";
    flags.push_back(std::move(own));
  }
}

void CalibrationFlags::note_idle(Status& status) const {
  std::vector<const google::protobuf::FieldDescriptor*> given;
  TrainConfig::GetReflection()->ListFields(config, &given);
  for (const auto* field : given)
    status.note_idle(field->name() != "data", flag_for_setting(field->name()), "there is no calibration");
  status.note_idle(context.has_value(), "--context", "there is no calibration");
  status.note_idle(tokens.has_value(), "--calibration-tokens", "there is no calibration");
}

CalibrationFlags::Windows CalibrationFlags::open(const ModelFolder& folder, Device device, Status& status,
                                                 int64_t streams) const {
  const TransformerConfig& model = folder.config();
  const int64_t asked = context.value_or(std::min(model.context, kDefaultContext));
  require_context_fits(asked, model);
  require(tokens.value_or(1) >= 1, "--calibration-tokens must be at least 1, not {}", tokens.value_or(1));
  const std::shared_ptr<const Communicator> alone = lone_rank();
  DataOpener opener(config, model.vocab, &folder, *alone, status.feedback());
  const Corpus corpus = opener.joined();
  opener.note_idle_settings();
  const int64_t total = std::min(corpus.size(), tokens.value_or(kDefaultTokens));
  const int64_t length = std::min(asked, total), windows = total / length, stride = corpus.size() / windows;
  if (streams == 0) return {{}, trial_windows(corpus, asked, stride, device)};
  require_memory(device, 4 * static_cast<double>(streams * total) * static_cast<double>(model.width), 1,
                 "calibration", "take fewer --calibration-tokens");
  status.say(fmt::format("calibrate  {} of {}", counted(windows, "window"), counted(length, "token")));
  return {windows_of(corpus, windows, length, 0, stride, false, device),
          trial_windows(corpus, asked, stride, device)};
}

}  // namespace mantissa::cli
