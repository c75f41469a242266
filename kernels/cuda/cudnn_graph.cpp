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
  kAtValues
};

struct Cudnn {
  Cudnn() {
    fe::cudnn_dlhandle = Library::cudnn().handle();
    cudaStream_t stream = compute_stream();
    cudnnStatus_t status = cudnnCreate(&handle);
    if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(handle, stream);
    require(status == CUDNN_STATUS_SUCCESS, "cuDNN does not start: {}", cudnnGetErrorString(status));
  }

  MANTISSA_IMPORT(Library::cudnn(), cudnnCreate);
  MANTISSA_IMPORT(Library::cudnn(), cudnnSetStream);
  MANTISSA_IMPORT(Library::cudnn(), cudnnGetErrorString);
  cudnnHandle_t handle = nullptr;
};

cudnnHandle_t handle() {
  static const Cudnn kStarted;
  return kStarted.handle;
}

class Builder {
 public:
  Builder(const AttentionCase& c, Graph& graph)
      : case_(c), heads_{c.query_heads, c.key_heads, c.head_size}, graph_(graph) {
    graph.set_io_data_type(c.dtype == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT)
        .set_sm_version(gpu().capability);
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
  template <class Attributes>
  Attributes with_scale_and_mask(Attributes attributes) const {
    attributes.set_attn_scale(1 / std::sqrt(static_cast<float>(heads_.size))).set_causal_mask(case_.causal);
    return attributes;
  }

  // The axes are always batch, head, token and element; the strides say how we store them.
  fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, Uid uid) const {
    const int64_t tokens = case_.tokens;
    tensor.set_uid(uid);
    if (uid == kLogWeights) {
      return tensor.set_dim({case_.batch, heads_.queries, tokens, 1})
          .set_stride({heads_.queries * tokens, tokens, 1, 1})
          .set_data_type(fe::DataType_t::FLOAT);
    }
    const bool is_result = uid == kResults || uid == kAtResults;
    const int64_t row = is_result ? heads_.query_columns() : heads_.columns();
    const int64_t heads = is_result || uid == kQueries || uid == kAtQueries ? heads_.queries : heads_.keys;
    return tensor.set_dim({case_.batch, heads, tokens, heads_.size})
        .set_stride({tokens * row, heads_.size, row, 1});
  }

  GraphTensor input(Uid uid) const {
    fe::graph::Tensor_attributes tensor;
    return graph_.tensor(describe(tensor, uid));
  }

  const AttentionCase& case_;
  Heads heads_;
  Graph& graph_;
};

fe::error_t prepare(Graph& graph, int64_t& workspace_bytes) {
  fe::error_t outcome = graph.validate();
  if (outcome.is_good()) outcome = graph.build_operation_graph(handle());
  if (outcome.is_good()) outcome = graph.create_execution_plans({fe::HeurMode_t::A});
  if (outcome.is_good())
    outcome = graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC}).check_support();
  if (outcome.is_good()) outcome = graph.build_plans();
  return outcome.is_good() ? graph.get_workspace_size(workspace_bytes) : outcome;
}

std::unordered_map<int64_t, void*> addresses(const AttentionCase& c, const AttentionPointers& at) {
  const int64_t keys = c.query_heads * c.head_size * size_of(c.dtype);
  const int64_t values = keys + c.key_heads * c.head_size * size_of(c.dtype);
  std::unordered_map<int64_t, void*> all{{kQueries, at.qkv},
                                         {kKeys, at.qkv + keys},
                                         {kValues, at.qkv + values},
                                         {kResults, at.values},
                                         {kLogWeights, at.log_weights}};
  if (c.backward) {
    all.insert({{kAtResults, at.at_values},
                {kAtQueries, at.at_qkv},
                {kAtKeys, at.at_qkv + keys},
                {kAtValues, at.at_qkv + values}});
  }
  return all;
}

}  // namespace

CudnnGraph build_cudnn_graph(const AttentionCase& c) {
  handle();
  const auto graph = std::make_shared<Graph>();
  c.backward ? Builder(c, *graph).backward() : Builder(c, *graph).forward();
  int64_t workspace_bytes = 0;
  if (fe::error_t outcome = prepare(*graph, workspace_bytes); outcome.is_bad())
    return {.refusal = outcome.get_message()};
  return {[c, graph, workspace_bytes](const AttentionPointers& pointers) {
    const Tensor workspace =
        Tensor::empty({round_up(workspace_bytes + 1, Allocator::kAlignment)}, DType::u8, Device::cuda);
    auto all = addresses(c, pointers);
    compute_stream();  // the handle has it already, but the queue is counted
    fe::error_t outcome = graph->execute(handle(), all, workspace.data());
    if (outcome.is_bad()) fail("cuDNN's attention failed: {}", outcome.get_message());
  }};
}

}  // namespace mantissa::cuda
