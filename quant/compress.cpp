#include "quant/compress.h"

#include <algorithm>
#include <set>

#include "autograd/forward_context.h"
#include "autograd/frozen_storage.h"
#include "core/check.h"
#include "core/named_table.h"
#include "kernels/cpu/team.h"
#include "kernels/quantize.h"
#include "quant/calibration.h"
#include "quant/fisher.h"
#include "quant/layer_compression.h"

namespace mantissa {
namespace {

constexpr auto kMethods = std::to_array<Named<CompressMethod>>({{"rtn", CompressMethod::rtn},
                                                                {"gptq", CompressMethod::gptq},
                                                                {"awq", CompressMethod::awq},
                                                                {"smoothquant", CompressMethod::smoothquant},
                                                                {"atom", CompressMethod::atom},
                                                                {"yaqa", CompressMethod::yaqa}});
constexpr auto kPrunings = std::to_array<Named<Pruning>>({{"none", Pruning::none},
                                                          {"magnitude", Pruning::magnitude},
                                                          {"wanda", Pruning::wanda},
                                                          {"sparsegpt", Pruning::sparsegpt}});

bool has_static_scale(const LayerFormat& format) {
  return format.inputs && format.inputs->tensor_scale == TensorScale::delayed;
}

bool is_plain_integer(const QuantSpec& spec, int bits) {
  return spec.element == integer(bits, -(1 << (bits - 1))) && spec.block_scale == BlockScale::fp32 &&
         spec.zero_point == ZeroPoint::none;
}

void require_suitable(const LayerFormat& format, CompressMethod method) {
  const std::string_view name = kMethods[static_cast<size_t>(method)].name;
  const QuantSpec& weights = format.weights;
  weights.validate();
  if (!weights.element.packed()) {
    require(method == CompressMethod::rtn && !format.inputs,
            "`method` {} and `inputs` need a `format` of 8 bits or fewer, such as int4, int8 or fp8", name);
    return;
  }
  for (const QuantSpec& spec : {weights, format.inputs.value_or(weights)}) {
    spec.validate();
    require(spec.element.packed() &&
                (spec.block_scale != BlockScale::none || spec.tensor_scale != TensorScale::none),
            "{} is not a scaled format of 8 bits or fewer; try int8, int4, nf4, fp8, an MX format or nvfp4",
            describe(spec));
  }
  if (method == CompressMethod::smoothquant) {
    require(format.inputs.has_value(),
            "`method` smoothquant is for rounded activations; give it `format` int8 or fp8, or add "
            "`inputs`. For "
            "weights alone, take gptq or awq");
  }
  if (method == CompressMethod::atom) {
    require(is_plain_integer(weights, 4) && format.inputs && is_plain_integer(*format.inputs, 4),
            "`method` atom makes symmetric int4 weights and activations; give it `format` int4, or take gptq "
            "for other formats");
  }
}

void require_compressible(LanguageModel& model, const LayerFormats& formats) {
  size_t found = 0;
  for (DecoderLayer* block : model.layers()) {
    for (const Projection& projection : block->projections()) {
      const Linear* layer = projection.layer;
      require(!layer->weight.is_packed(), "{} is quantised already; start from the model before quantising",
              layer->name());
      require(!layer->adapter, "{} has an adapter; save the model, which merges it, and compress that",
              layer->name());
      require(!layer->weight.has_value() || !ParameterStorage::of(layer->weight).is_spread(),
              "the model is spread over the ranks; save it, and compress the folder");
      found += formats.count(layer->name());
    }
  }
  require(found == formats.size(), "some of the formats are for layers that the model does not have");
}

// `statistics` and `defect` are as for `LayerCompression`, with an entry for each projection.
std::vector<LayerReport> compress_block(DecoderLayer& block, const CompressOptions& options,
                                        std::vector<LayerStatistics> statistics, const std::string& defect,
                                        const Progress& progress) {
  const std::vector<Projection> projections = block.projections();
  std::vector<LayerReport> reports;
  // Go from the last layer to the first, because smoothing a layer changes the one before it.
  for (size_t index = projections.size(); index-- > 0;) {
    const Projection& projection = projections[index];
    if (!options.formats.contains(projection.layer->name())) continue;
    LayerCompression compression(*projection.layer, options, std::exchange(statistics[index], {}), defect);
    // AWQ does not clip the query and key rows. Their errors pass through the softmax, so the size of such
    // an error says little about its effect.
    reports.insert(reports.begin(), compression.run(InputSource(projection), projection.score_rows));
    progress(1 - static_cast<double>(index) / static_cast<double>(projections.size()));
  }
  block.initialize(1, options.device);
  return reports;
}

// Reports the progress of a step that starts at `first` and takes `length`, both as shares of the whole.
Progress part_of(const Progress& whole, double first, double length) {
  return [=](double share) {
    if (whole) whole(first + share * length);
  };
}

std::vector<LayerReport> compress_forwards(LanguageModel& model, const CompressOptions& options) {
  std::optional<Calibration> calibration;
  if (options.needs_calibration()) calibration.emplace(model, options.calibration, options.device);
  const std::vector<DecoderLayer*> blocks = model.layers();
  const double each = 1 / static_cast<double>(blocks.size());
  std::vector<LayerReport> reports;
  for (double done = 0; DecoderLayer * block : blocks) {
    const Progress progress = part_of(options.progress, done++ * each, each);
    block->initialize(1, options.device);
    std::vector<LayerStatistics> statistics(block->projections().size());
    if (calibration) {
      for (size_t index = 0;
           InputStatistics & inputs : calibration->measure(*block, true, part_of(progress, 0, 0.5)))
        statistics[index++].inputs = std::move(inputs);
    }
    std::ranges::move(compress_block(*block, options, std::move(statistics),
                                     calibration ? calibration->defect() : "", part_of(progress, 0.5, 0.4)),
                      std::back_inserter(reports));
    if (calibration && block != blocks.back()) calibration->pass_through(*block);
  }
  model.initialize(1, options.device);
  return reports;
}

std::vector<LayerReport> compress_backwards(LanguageModel& model, const CompressOptions& options) {
  constexpr double kForwardShare = 0.3;
  FisherCalibration calibration(model, options.calibration, options.device,
                                part_of(options.progress, 0, kForwardShare));
  const std::vector<DecoderLayer*> blocks = model.layers();
  const double each = (1 - kForwardShare) / static_cast<double>(blocks.size());
  std::vector<LayerReport> reports;
  for (size_t done = 0; done < blocks.size(); ++done) {
    DecoderLayer& block = *blocks[blocks.size() - 1 - done];
    const Progress progress =
        part_of(options.progress, kForwardShare + static_cast<double>(done) * each, each);
    const std::vector<LayerReport> own =
        compress_block(block, options, calibration.measure(block, part_of(progress, 0, 0.8)),
                       calibration.defect(), part_of(progress, 0.8, 0.2));
    reports.insert(reports.begin(), own.begin(), own.end());
  }
  return reports;
}

// Only the head has inputs to round, and so has an embedding that is tied to it.
void pack_ends(LanguageModel& model, const CompressOptions& options, const LayerFormat& format) {
  for (Parameter* weight :
       std::set{model.embeddings()[0]->parameters()[0], model.outputs().back()->parameters()[0]}) {
    const Tensor values = weight->gathered();
    require(all_finite(values), "{} has non-finite values", weight->name());
    PackedWeight packed{
        {{kernels::quantize(values, format.weights), weight->is_head() ? format.inputs : std::nullopt}}};
    FrozenStorage::assign_packed(*weight, [packed] { return packed; });
  }
  model.initialize(1, options.device);
}

}  // namespace

CompressMethod method_named(std::string_view name) { return row_named(kMethods, name, "`method`").value; }

Pruning pruning_named(std::string_view name) { return row_named(kPrunings, name, "`pruning`").value; }

bool CompressOptions::needs_calibration() const {
  return method != CompressMethod::rtn || pruning == Pruning::wanda || pruning == Pruning::sparsegpt ||
         std::ranges::any_of(formats, [](const auto& layer) { return has_static_scale(layer.second); });
}

void CompressOptions::validate() const {
  require(!formats.empty(), "no layer is left to compress");
  for (const auto& [layer, format] : formats) require_suitable(format, method);
  if (head) {
    require(head->weights.element.packed() && !has_static_scale(*head),
            "`head` takes a format of 8 bits or fewer, and no static scale for its inputs");
    require_suitable(*head, CompressMethod::rtn);
  }
  require(damping >= 0 && damping <= 10, "`damping` must be from 0 to 10, not {}", damping);
  require(!smoothing || (*smoothing >= 0 && *smoothing <= 1), "`smoothing` must be from 0 to 1, not {}",
          smoothing.value_or(0));
  require(outliers >= 0, "`outliers` must be 0 or more, not {}", outliers);
}

std::vector<LayerReport> compress(LanguageModel& model, const CompressOptions& options) {
  options.validate();
  require(options.calibration.count > 0 || !options.needs_calibration(),
          "this method, pruning or static scale needs calibration data");
  require_compressible(model, options.formats);
  model.freeze();
  std::vector<LayerReport> reports;
  const auto work = [&] {
    reports = options.method == CompressMethod::yaqa ? compress_backwards(model, options)
                                                     : compress_forwards(model, options);
    if (options.head) pack_ends(model, options, *options.head);
  };
  options.device == Device::cpu ? cpu::with_team(work) : work();
  return reports;
}

}  // namespace mantissa
