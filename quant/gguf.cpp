#include "quant/gguf.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "core/text.h"
#include "kernels/cpu/team.h"
#include "kernels/reduce.h"
#include "precision/packed_weight.h"
#include "quant/calibration.h"
#include "quant/compress.h"
#include "quant/gguf/model_keys.h"
#include "quant/gguf/model_tensors.h"
#include "quant/gguf/rows.h"
#include "quant/gguf/tokenizer_keys.h"

namespace mantissa {
namespace {

using gguf::Type;

constexpr float kLargestHalf = 65504;

class Export {
 public:
  Export(const ModelFolder& folder, const GgufOptions& options)
      : folder_(folder), options_(options), owned_(make_language_model(folder.config())) {}

  GgufReport write(const std::filesystem::path& file) {
    gguf::Metadata metadata;
    report_.notes = gguf::add_architecture(model_.config(), metadata);

    metadata.add("general.file_type", mix_.file_type);
    metadata.add("general.quantization_version", int64_t{2});
    std::ranges::move(gguf::add_tokenizer(folder_, options_.name, metadata),
                      std::back_inserter(report_.notes));
    load();
    guess_head_importance();
    if (options_.calibration.count > 0) measure_importance();

    std::vector<gguf::TensorEntry> entries;
    double linear_bytes = 0, linear_weights = 0;
    for (const gguf::ModelTensor& tensor : gguf::tensors_of(model_)) {
      const gguf::TensorEntry& entry = entries.emplace_back(entry_for(tensor));
      if (entry.shape.rank() == 1 || tensor.block < 0) continue;
      linear_bytes += static_cast<double>(entry.bytes());
      linear_weights += static_cast<double>(entry.shape.elements());
    }
    std::ranges::move(gguf::rope_tensors(model_.config()), std::back_inserter(entries));
    for (const gguf::TensorEntry& entry : entries) ++report_.tensors[std::string(describe(entry.type).name)];
    for (const auto& [note, count] : tensors_by_note_)
      report_.notes.push_back(fmt::format("{}: {}", counted(count, "tensor"), note));
    report_.bits_per_weight = 8 * linear_bytes / linear_weights;
    report_.bytes = gguf::write_container(file, metadata, entries);
    return report_;
  }

 private:
  void load() {
    folder_.load_into(model_);
    model_.freeze();
    LayerFormats trained = folder_.qat_formats();
    for (auto& [layer, format] : trained) format.inputs = {};
    if (!trained.empty() && !folder_.is_quantized())
      compress(model_, {.formats = trained, .device = options_.device});
    model_.initialize(1, options_.device);
    if (std::ranges::any_of(model_.layers(),
                            [](const DecoderLayer* layer) { return layer->kv_rounding.has_value(); }))
      report_.notes.emplace_back("the KV cache's format is left to llama.cpp");
  }

  void set_importance(const Parameter& weight, std::vector<float> mean_squares) {
    const float mean =
        std::reduce(mean_squares.begin(), mean_squares.end()) / static_cast<float>(mean_squares.size());
    if (!std::isnormal(mean)) return;
    // The small constant keeps some importance for a channel that seems unused.
    for (float& value : mean_squares) value = value / mean + 1e-3F;
    importance_[&weight] = std::move(mean_squares);
  }

  // Estimates the head's importance without data: the final norm's gains show which of its inputs are large.
  void guess_head_importance() {
    const std::vector<gguf::ModelTensor> tensors = gguf::tensors_of(model_);
    const Tensor gains = std::ranges::find(tensors, "output_norm", &gguf::ModelTensor::role)->value();
    std::vector<float> squares(gains.elements());
    std::ranges::transform(gains.floats(), squares.begin(), [](float gain) { return gain * gain; });
    set_importance(**std::ranges::find_if(model_.parameters(), &Parameter::is_head), squares);
  }

  void measure_importance() {
    if (describe(mix_.main).part_values == 0 || mix_.main == Type::q8_0 || mix_.main == Type::mxfp4) {
      report_.notes.push_back(message("{} has nothing to fit, so `data` is not used", mix_.name));
      return;
    }
    Calibration calibration(model_, options_.calibration, options_.device);
    if (!calibration.defect().empty()) {
      report_.notes.push_back("there is no importance matrix, since " + calibration.defect());
      return;
    }
    calibration_share_ = 0.8;
    for (double done = 0; DecoderLayer * block : model_.layers()) {
      const auto inputs = calibration.measure(*block, false, [&](double share) {
        show(calibration_share_ * (done + share) / static_cast<double>(model_.config().layers));
      });
      for (size_t index = 0; index < inputs.size(); ++index) {
        if (!inputs[index].is_usable()) continue;
        set_importance(block->projections()[index].layer->weight, inputs[index].mean_square);
      }
      calibration.pass_through(*block);
      ++done;
    }
  }

  Type fitting_type(const gguf::ModelTensor& tensor) {
    const Type wanted = mix_.type_for(tensor, model_.config());
    const int64_t columns = tensor.shape()[-1];
    Type type = wanted;
    while (columns % describe(type).values != 0) type = describe(type).fallback;
    if (type != wanted) {
      ++tensors_by_note_[fmt::format("{} instead of {}, whose blocks of {} do not divide rows of {}",
                                     describe(type).name, describe(wanted).name, describe(wanted).values,
                                     columns)];
    }
    return type;
  }

  // Returns the parameter's quantised codes, if it has any and `type` can hold them unchanged.
  std::optional<QuantizedTensor> codes_of(const Parameter& parameter, Type type) {
    const std::optional<PackedWeight> packed = ParameterStorage::of(parameter).packed();
    if (!packed) return {};
    if (packed->pieces[0].input) ++tensors_by_note_["the inputs' rounding is left to llama.cpp"];
    const bool is_simple = packed->is_one_matrix();
    const QuantizedTensor& matrix = packed->pieces[0].matrix;
    if (is_simple && gguf::has_grid_of(type, matrix)) return matrix;
    if (type == Type::f32) return {};
    std::string advice;
    for (const Type other : {Type::q8_0, Type::q4_1, Type::q4_0, Type::mxfp4}) {
      if (is_simple && gguf::has_grid_of(other, matrix))
        advice = message("; `gguf` {} would keep its codes", describe(other).name);
    }
    ++tensors_by_note_[fmt::format("rounded again, since {} lacks the model's own grid{}", mix_.name,
                                   advice)];
    return {};
  }

  gguf::TensorEntry entry_for(const gguf::ModelTensor& tensor) {
    const Type type = fitting_type(tensor);
    const std::optional<QuantizedTensor> codes = codes_of(*tensor.parameter, type);
    report_.kept += codes ? 1 : 0;
    return {
        tensor.name(), tensor.shape(), type, [this, tensor, type, codes] {
          show(calibration_share_ + (1 - calibration_share_) * written_ / model_.config().parameter_count());
          written_ += static_cast<double>(tensor.shape().elements());
          const Tensor value = tensor.value();
          require(kernels::amax(value).item() <=
                      (type == Type::f32 || type == Type::bf16 ? kLargestFloat : kLargestHalf),
                  "{} has values that are not finite, or too large for {}", tensor.parameter->name(),
                  describe(type).name);
          if (codes) return gguf::copy_rows(codes->to(Device::cpu), tensor.rows, type);
          return gguf::encode_rows(value.reshape({value.shape()[0], value.elements() / value.shape()[0]}),
                                   tensor.rows, type, importance_[tensor.parameter]);
        }};
  }

  void show(double share) const {
    if (options_.progress) options_.progress(share);
  }

  const ModelFolder& folder_;
  const GgufOptions& options_;
  const gguf::Mix& mix_ = gguf::Mix::named(options_.type);
  std::unique_ptr<LanguageModel> owned_;
  LanguageModel& model_ = *owned_;
  std::map<const Parameter*, std::vector<float>> importance_;
  std::map<std::string, int64_t> tensors_by_note_;
  GgufReport report_;
  double calibration_share_ = 0, written_ = 0;
};

}  // namespace

GgufReport export_gguf(const ModelFolder& folder, const std::filesystem::path& file,
                       const GgufOptions& options) {
  GgufReport report;
  cpu::with_team([&] { report = Export(folder, options).write(file); });
  return report;
}

}  // namespace mantissa
