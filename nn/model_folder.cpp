#include "nn/model_folder.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "autograd/parameter_home.h"
#include "core/check.h"
#include "kernels/elementwise.h"
#include "kernels/layout.h"
#include "nn/config_json.h"
#include "nn/tensor_names.h"
#include "nn/weight_files.h"

namespace mantissa {
namespace {

constexpr int64_t kMaxCompanionBytes = int64_t{256} << 20;
constexpr std::array kCompanionFiles{"tokenizer.json",
                                     "tokenizer_config.json",
                                     "special_tokens_map.json",
                                     "added_tokens.json",
                                     "vocab.json",
                                     "merges.txt",
                                     "tokenizer.model",
                                     "chat_template.jinja",
                                     "generation_config.json"};

// The stored tensors by their names without prefixes. Each is claimed at most once.
class Unclaimed {
 public:
  explicit Unclaimed(const WeightFiles& files) : files_(files) {
    for (const auto& [name, tensor] : files.tensors()) {
      const std::string bare = without_prefixes(name);
      if (is_leftover_buffer(bare)) continue;
      const auto [place, is_new] = tensors_.emplace(bare, tensor);
      require(is_new, "{}: the tensors {} and {} stand for the same weights", files.path(),
              place->second.name, name);
    }
  }

  bool has(const std::string& name) const { return tensors_.contains(without_prefixes(name)); }

  StoredTensor claim(const std::string& name, const Shape& shape) {
    require(has(name), "{}: the tensor {} is missing", files_.path(), name);
    StoredTensor tensor = std::move(tensors_.extract(without_prefixes(name)).mapped());
    require(tensor.floating_dtype().has_value(),
            "{}: the tensor {} is {}; only F32, BF16 and F16 are read, so save the model in one of those",
            files_.path(), tensor.name, tensor.type);
    require(tensor.shape == shape, "{}: the tensor {} has the shape {}, but config.json calls for {}",
            files_.path(), tensor.name, tensor.shape, shape);
    return tensor;
  }

  void require_none_left() const {
    if (tensors_.empty()) return;
    fail("{}: the tensor {} has no place in the model that config.json describes", files_.path(),
         tensors_.begin()->second.name);
  }

 private:
  const WeightFiles& files_;
  std::map<std::string, StoredTensor> tensors_;
};

// A tied matrix may be stored under either name, or under both if the two are equal.
StoredTensor claim_tied(const StoredPart& embedding, Unclaimed& unclaimed, const WeightFiles& files) {
  if (!unclaimed.has(kHeadName)) return unclaimed.claim(embedding.name, embedding.shape);
  StoredTensor head = unclaimed.claim(kHeadName, embedding.shape);
  if (!unclaimed.has(embedding.name)) return head;
  const Tensor first = kernels::converted(files.read(head), DType::fp32);
  const Tensor second =
      kernels::converted(files.read(unclaimed.claim(embedding.name, embedding.shape)), DType::fp32);
  require(std::memcmp(first.data(), second.data(), first.bytes()) == 0,
          "{}: {} differs from {}, but config.json says that they are tied; set tie_word_embeddings to false",
          files.path(), kHeadName, embedding.name);
  return head;
}

Initializer stacked(std::shared_ptr<const WeightFiles> files, std::vector<StoredTensor> pieces,
                    bool transposed) {
  return [files = std::move(files), pieces = std::move(pieces), transposed](const Tensor& part,
                                                                            const Noise& place) {
    int64_t start = 0;
    for (const StoredTensor& piece : pieces) {
      const int64_t first = std::max(start, place.first);
      const int64_t count = std::min(start + piece.shape.elements(), place.first + part.elements()) - first;
      if (count > 0) {
        const Tensor values = transposed ? kernels::transpose(files->read(piece), 0, 1) : files->read(piece);
        kernels::convert(values.flat().slice(first - start, count), part.slice(first - place.first, count));
      }
      start += piece.shape.elements();
    }
  };
}

}  // namespace

ModelFolder::ModelFolder(const std::filesystem::path& path) {
  std::error_code absent;
  require(is_directory(path, absent),
          "{} is not a folder; a model is a folder with config.json and model.safetensors", path);
  ParsedConfig parsed = read_config_json(path / "config.json");
  config_ = parsed.config;
  notes_ = std::move(parsed.notes);
  extras_.settings = std::move(parsed.other_settings);
  weights_ = std::make_shared<WeightFiles>(path);
  for (const char* name : kCompanionFiles) {
    if (exists(path / name, absent)) extras_.files[name] = read_file(path / name, kMaxCompanionBytes);
  }
  if (!has_tokenizer() &&
      (extras_.files.contains("tokenizer.model") || extras_.files.contains("vocab.json"))) {
    notes_.emplace_back("the model has tokenizer files but no tokenizer.json, so any text is read as bytes");
  }
}

void ModelFolder::load_into(Transformer& model) const {
  Unclaimed unclaimed(*weights_);
  std::vector<std::pair<Parameter*, Initializer>> sources;
  for (const StoredParameter& stored : stored_parameters(model)) {
    const bool tied = model.config().is_tied() && stored.parameter == &model.token_embedding.weight;
    std::vector<StoredTensor> pieces;
    pieces.reserve(stored.parts.size());
    for (const StoredPart& part : stored.parts) {
      pieces.push_back(tied ? claim_tied(part, unclaimed, *weights_)
                            : unclaimed.claim(part.name, part.shape));
    }
    sources.emplace_back(stored.parameter, stacked(weights_, std::move(pieces), stored.transposed));
  }
  unclaimed.require_none_left();
  for (const auto& [parameter, source] : sources) parameter->assign(source);
}

void save_model(const Communicator& ranks, Transformer& model, const std::filesystem::path& folder,
                const SaveOptions& options) {
  require(is_floating(options.dtype), "weights cannot be saved as {}", options.dtype);
  struct Source {
    const Parameter* parameter;
    int64_t first, rows;
    bool transposed;
  };
  std::vector<StoredTensor> tensors;
  std::vector<Source> sources;
  for (const StoredParameter& stored : stored_parameters(model)) {
    int64_t first = 0;
    for (const StoredPart& part : stored.parts) {
      const int64_t rows = part.shape[stored.transposed ? 1 : 0];
      tensors.push_back({part.name, stored_type_of(options.dtype), part.shape});
      sources.push_back({stored.parameter, first, rows, stored.transposed});
      first += rows;
    }
  }
  if (ranks.rank() == 0) {
    const std::string config = config_json(model.config(), options.dtype, options.extras.settings);
    make_folder(folder);
    // Tensors of one dtype are asked for in their order, which the other ranks follow.
    write_weight_files(folder, tensors, options.max_file_bytes, [&](size_t index) {
      const auto& [parameter, first, count, transposed] = sources[index];
      const Tensor rows = parameter->gathered().slice(first, count);
      return kernels::converted(transposed ? kernels::transpose(rows, 0, 1) : rows, options.dtype)
          .to(Device::cpu);
    });
    for (const auto& [name, content] : options.extras.files) write_file(folder / name, content);
    write_file(folder / "config.json", config);  // last, so that a folder with a config is whole
  } else {
    for (const Source& source : sources) source.parameter->gathered();
  }
  ranks.largest(0);
}

void save_model(Transformer& model, const std::filesystem::path& folder, const SaveOptions& options) {
  for (const Parameter* parameter : model.parameters()) {
    require(!ParameterHome::of(*parameter).is_spread(),
            "the model is spread over the ranks, so all must call save_model(world, ...)");
  }
  save_model(*lone_rank(), model, folder, options);
}

}  // namespace mantissa
