#include "autograd/forward_context.h"
#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "kernels/elementwise.h"
#include "kernels/layout.h"
#include "models/hf/config_json.h"
#include "models/hf/packed_tensors.h"
#include "models/hf/qat_scales.h"
#include "models/model_folder.h"

namespace mantissa {
namespace {

std::optional<PackedWeight> packed_form(const StoredParameter& stored, const SaveOptions& options) {
  if (options.unpack || !stored.parameter->is_packed() || (stored.layer != nullptr && stored.layer->adapter))
    return {};
  ParameterStorage& storage = ParameterStorage::of(*stored.parameter);
  require(!storage.is_spread(),
          "{} is packed and spread over the ranks, so it can only be saved with `unpack`",
          stored.parameter->name());
  const std::optional<PackedWeight> weight = storage.packed();
  return weight ? std::optional(weight->to(Device::cpu)) : std::nullopt;
}

// Throws if the dtype is too narrow for a value.
Tensor narrowed(const Tensor& values, DType dtype, const std::string& name) {
  Tensor out = kernels::converted(values, dtype);
  require(dtype == DType::fp32 || all_finite(out) || !all_finite(values),
          "{} has values that are too large for {}; choose a wider `dtype`", name, dtype);
  return out;
}

void append_plain(const StoredParameter& stored, DType dtype, std::vector<TensorToWrite>& tensors) {
  for (int64_t first = 0; const StoredPart& part : stored.parts) {
    const int64_t count = part.shape[stored.transposed ? 1 : 0];
    tensors.push_back(
        {{part.name, stored_type_of(dtype), part.shape}, [stored, first, count, dtype, name = part.name] {
           const Tensor rows = merged_value(stored).slice(first, count);
           return narrowed(stored.transposed ? kernels::transpose(rows, 0, 1) : rows, dtype, name);
         }});
    first += count;
  }
  // Write a frozen weight in chunks where possible, because a whole embedding in FP32 would set the peak
  // memory of a QLoRA run.
  const ParameterStorage& storage = ParameterStorage::of(*stored.parameter);
  if (storage.is_remade() && stored.parts.size() == 1 && !stored.transposed &&
      (stored.layer == nullptr || !stored.layer->adapter)) {
    tensors.back().stretch = [&storage, dtype, name = stored.parts[0].name](int64_t written) {
      return narrowed(storage.remade(written / size_of(dtype)), dtype, name);
    };
  }
}

}  // namespace

void save_model(const Communicator& ranks, LanguageModel& model, const std::filesystem::path& folder,
                const SaveOptions& options) {
  require(is_floating(options.dtype), "weights cannot be saved as {}", options.dtype);
  const std::vector<StoredParameter> parameters = stored_parameters(model);
  const bool any_packed = std::ranges::any_of(
      parameters, [&](const StoredParameter& stored) { return packed_form(stored, options).has_value(); });
  std::vector<TensorToWrite> tensors;
  std::vector<std::pair<std::string, std::optional<LayerPacking>>> linears;
  if (model.config().is_tied()) linears.emplace_back("lm_head", std::nullopt);
  for (const StoredParameter& stored : parameters) {
    const std::optional<PackedWeight> packed = packed_form(stored, options);
    if (packed) {
      std::ranges::move(tensors_of(*packed, modules_of(stored)), std::back_inserter(tensors));
    } else {
      // A quantised model keeps its vectors in FP32, because smoothing folds scales into the norms' gains and
      // the biases, which must not be rounded again.
      append_plain(stored, any_packed && stored.parameter->shape().rank() == 1 ? DType::fp32 : options.dtype,
                   tensors);
    }
    for (const StoredPart& part : stored.parts) {
      if (stored.layer != nullptr || packed || stored.parameter->is_router())
        linears.emplace_back(part.module(), packed ? std::optional(LayerPacking::of(*packed)) : std::nullopt);
    }
  }
  require(options.unpack ||
              std::ranges::none_of(model.layers(),
                                   [](const DecoderLayer* layer) { return layer->kv_rounding.has_value(); }),
          "the scales of the model's KV cache cannot be written; save with `unpack`");
  const Json packing =
      any_packed ? PackingConfig::write(linears, model.embeddings()[0]->parameters()[0]->is_packed())
                 : Json();
  write_weight_files(ranks, folder, tensors, options.max_file_bytes);
  if (ranks.rank() == 0) {
    for (const auto& [name, content] : options.extras.files) {
      make_folder((folder / name).parent_path());
      write_file(folder / name, content);
    }
    const bool has_qat_scales = save_qat_scales(model, options.qat_formats, folder);
    // config.json is written last, so that a folder that has one is complete.
    write_file(folder / "config.json", config_json(model.config(), options, packing, has_qat_scales));
  }
  ranks.barrier();
}

void save_model(LanguageModel& model, const std::filesystem::path& folder, const SaveOptions& options) {
  require(!any_is_spread(model.parameters()),
          "the model is spread over the ranks, so all must call save_model(world, ...)");
  save_model(*lone_rank(), model, folder, options);
}

}  // namespace mantissa
