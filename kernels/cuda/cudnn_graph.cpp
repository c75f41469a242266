// The only file that includes cuDNN's frontend, which takes most of a minute to compile.
#include "kernels/cuda/cudnn_graph.h"

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include "core/check.h"
#include "core/cuda/library.h"
#include "core/cuda/stream.h"
#include "core/gpu.h"
#include "core/heads.h"
#include "core/host_device.h"
#include "core/tensor.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace mantissa::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

enum Uid : int64_t {
  kQueries = 1,
  kKeys,
  kValues,
  kResults,
  kLogWeights,
  kAtResults,
  kAtQueries,
  kAtKeys,
  kAtValues,
  kBias
};

struct Cudnn {
  Cudnn() {
    cudaStream_t stream = compute_stream();
    cudnnStatus_t status = cudnnCreate(&handle);
    if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(handle, stream);
    require(status == CUDNN_STATUS_SUCCESS, "cuDNN does not start: {}", cudnnGetErrorString(status));
  }

  const Library& library = Library::cudnn(gpu().capability);
  MANTISSA_IMPORT(library, cudnnCreate);
  MANTISSA_IMPORT(library, cudnnSetStream);
  MANTISSA_IMPORT(library, cudnnGetErrorString);
  cudnnHandle_t handle = nullptr;
};

cudnnHandle_t handle() {
  static const Cudnn kStarted;
  return kStarted.handle;
}

void aim(Graph& graph, const CudnnTarget& target) {
  graph.set_sm_version(target.capability);
  if (target.properties.empty()) return;
  const auto properties = std::make_shared<fe::DeviceProperties>();
  fe::error_t outcome = properties->deserialize({target.properties.begin(), target.properties.end()});
  if (outcome.is_bad()) fail("cuDNN cannot read the GPU's properties: {}", outcome.get_message());
  graph.set_device_properties(properties);
}

class Builder {
 public:
  Builder(const AttentionCase& c, AttentionPiece piece, Graph& graph)
      : case_(c), piece_(piece), heads_{c.query_heads, c.key_heads, c.head_size}, graph_(graph) {
    graph.set_io_data_type(data_type())
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void forward() const {
    const auto [results, log_weights] =
        graph_.sdpa(input(kQueries), input(kKeys), input(kValues),
                    with_scale_and_mask(fe::graph::SDPA_attributes().set_generate_stats(true)));
    describe(*results, kResults).set_output(true);
    describe(*log_weights, kLogWeights).set_output(true);
  }

  void backward() const {
    const auto [at_queries, at_keys, at_values] = graph_.sdpa_backward(
        input(kQueries), input(kKeys), input(kValues), input(kResults), input(kAtResults), input(kLogWeights),
        with_scale_and_mask(fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(true)));
    describe(*at_queries, kAtQueries).set_output(true);
    describe(*at_keys, kAtKeys).set_output(true);
    describe(*at_values, kAtValues).set_output(true);
  }

 private:
  fe::DataType_t data_type() const {
    return case_.dtype == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF;
  }

  template <class Attributes>
  Attributes with_scale_and_mask(Attributes attributes) const {
    attributes.set_attn_scale(case_.scale.value_or(1 / std::sqrt(static_cast<float>(heads_.size))))
        .set_causal_mask(case_.causal);
    if (case_.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(case_.window));
    if (case_.has_bias) attributes.set_bias(input(kBias));
    return attributes;
  }

  // cuDNN's axes are always [batch, head, token, element]; the strides describe our layout.
  fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, Uid uid) const {
    const int64_t tokens = case_.tokens;
    const int64_t queries = piece_.key_heads * heads_.queries / heads_.keys;
    tensor.set_uid(uid);
    if (uid == kLogWeights) {
      return tensor.set_dim({piece_.batch, queries, tokens, 1})
          .set_stride({queries * tokens, tokens, 1, 1})
          .set_data_type(fe::DataType_t::FLOAT);
    }
    if (uid == kBias) {
      const int64_t columns = case_.bias_columns();
      return tensor.set_dim({piece_.batch, 1, tokens, tokens})
          .set_stride({tokens * columns, tokens * columns, columns, 1})
          .set_data_type(data_type());
    }
    const bool is_result = uid == kResults || uid == kAtResults;
    const int64_t row = is_result ? heads_.query_columns() : heads_.columns();
    const int64_t heads = is_result || uid == kQueries || uid == kAtQueries ? queries : piece_.key_heads;
    return tensor.set_dim({piece_.batch, heads, tokens, heads_.size})
        .set_stride({tokens * row, heads_.size, row, 1})
        .set_data_type(data_type());
  }

  GraphTensor input(Uid uid) const {
    fe::graph::Tensor_attributes tensor;
    return graph_.tensor(describe(tensor, uid));
  }

  const AttentionCase& case_;
  AttentionPiece piece_;
  Heads heads_;
  Graph& graph_;
};

fe::error_t build_engine(Graph& graph, std::string_view engine) {
  if (engine.empty()) return graph.build_plans();
  for (int64_t index = 0; index < graph.get_execution_plan_count(); ++index) {
    std::string name;
    if (graph.get_plan_name_at_index(index, name).is_good() && name == engine)
      return graph.build_plan_at_index(index);
  }
  return {fe::error_code_t::GRAPH_NOT_SUPPORTED, fmt::format("cuDNN does not offer {}", engine)};
}

fe::error_t find_engines(Graph& graph, const CudnnTarget& target) {
  fe::error_t outcome = graph.validate();
  if (outcome.is_good())
    outcome =
        target.properties.empty() ? graph.build_operation_graph(handle()) : graph.build_operation_graph();
  if (outcome.is_good()) outcome = graph.create_execution_plans({fe::HeurMode_t::A});
  if (outcome.is_good())
    outcome = graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC}).check_support();
  return outcome;
}

// The tensors' addresses for the piece whose first sample and key head are `from`.
std::unordered_map<int64_t, void*> addresses(const AttentionCase& c, const AttentionPointers& at,
                                             AttentionPiece from) {
  const Heads heads{c.query_heads, c.key_heads, c.head_size};
  const int64_t query_head = from.key_heads * heads.queries / heads.keys;
  const auto offset = [&](int64_t row, int64_t head) {
    return (from.batch * c.tokens * row + head * heads.size) * size_of(c.dtype);
  };
  const int64_t queries = offset(heads.columns(), query_head);
  const int64_t keys = offset(heads.columns(), heads.queries + from.key_heads);
  const int64_t values = offset(heads.columns(), heads.queries + heads.keys + from.key_heads);
  const int64_t results = offset(heads.query_columns(), query_head);
  std::unordered_map<int64_t, void*> all{
      {kQueries, at.qkv + queries},
      {kKeys, at.qkv + keys},
      {kValues, at.qkv + values},
      {kResults, at.values + results},
      {kLogWeights, at.log_weights + (from.batch * heads.queries + query_head) * c.tokens * sizeof(float)}};
  if (c.backward) {
    all.insert({{kAtResults, at.at_values + results},
                {kAtQueries, at.at_qkv + queries},
                {kAtKeys, at.at_qkv + keys},
                {kAtValues, at.at_qkv + values}});
  }
  if (c.has_bias) all[kBias] = at.bias + from.batch * c.tokens * c.bias_columns() * size_of(c.dtype);
  return all;
}

}  // namespace

CudnnGraph build_cudnn_graph(const AttentionCase& c, AttentionPiece piece, const CudnnTarget& target,
                             std::string_view engine) {
  fe::cudnn_dlhandle = Library::cudnn(target.capability).handle();
  const auto graph = std::make_shared<Graph>();
  aim(*graph, target);
  c.backward ? Builder(c, piece, *graph).backward() : Builder(c, piece, *graph).forward();
  fe::error_t outcome = find_engines(*graph, target);
  CudnnGraph built{.supported = outcome.is_good(), .piece = piece};
  if (outcome.is_good()) outcome = build_engine(*graph, engine);
  if (outcome.is_good()) outcome = graph->get_plan_name(built.engine);
  if (outcome.is_good()) outcome = graph->get_workspace_size(built.workspace_bytes);
  if (outcome.is_bad()) return {.refusal = outcome.get_message(), .supported = built.supported};
  built.run = [c, piece, graph, workspace_bytes = built.workspace_bytes](const AttentionPointers& pointers) {
    const Tensor workspace =
        Tensor::empty({round_up(workspace_bytes + 1, Allocator::kAlignment)}, DType::u8, Device::cuda);
    for (int64_t sample = 0; sample < c.batch; sample += piece.batch) {
      for (int64_t head = 0; head < c.key_heads; head += piece.key_heads) {
        auto all = addresses(c, pointers, {sample, head});
        // The handle already has the stream; this call only counts the queued work.
        compute_stream();
        fe::error_t ran = graph->execute(handle(), all, workspace.data());
        if (ran.is_bad()) fail("cuDNN's attention failed: {}", ran.get_message());
      }
    }
  };
  return built;
}

}  // namespace mantissa::cuda
