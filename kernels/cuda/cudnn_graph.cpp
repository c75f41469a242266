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

// The samples and key heads that one call takes.
struct Piece {
  int64_t batch, key_heads;
};

// Repeatable backward keeps two bytes for every score, which for long sequences is more than the model.
Piece piece_of(const AttentionCase& c, int64_t workspace_limit) {
  if (!c.backward) return {c.batch, c.key_heads};
  const auto largest_divisor = [&](int64_t count, int64_t bytes_each) {
    int64_t divisor = std::clamp<int64_t>(workspace_limit / bytes_each, 1, count);
    while (count % divisor != 0) --divisor;
    return divisor;
  };
  const int64_t per_sample = 2 * c.query_heads * c.tokens * c.tokens;
  return {largest_divisor(c.batch, per_sample), largest_divisor(c.key_heads, per_sample / c.key_heads)};
}

class Builder {
 public:
  Builder(const AttentionCase& c, Piece piece, Graph& graph)
      : case_(c), piece_(piece), heads_{c.query_heads, c.key_heads, c.head_size}, graph_(graph) {
    graph.set_io_data_type(data_type())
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
  fe::DataType_t data_type() const {
    return case_.dtype == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF;
  }

  template <class Attributes>
  Attributes with_scale_and_mask(Attributes attributes) const {
    attributes.set_attn_scale(1 / std::sqrt(static_cast<float>(heads_.size))).set_causal_mask(case_.causal);
    return attributes;
  }

  // The axes are always batch, head, token and element; the strides say how we store them.
  fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, Uid uid) const {
    const int64_t tokens = case_.tokens;
    const int64_t queries = piece_.key_heads * heads_.queries / heads_.keys;
    tensor.set_uid(uid);
    if (uid == kLogWeights) {
      return tensor.set_dim({piece_.batch, queries, tokens, 1})
          .set_stride({queries * tokens, tokens, 1, 1})
          .set_data_type(fe::DataType_t::FLOAT);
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
  Piece piece_;
  Heads heads_;
  Graph& graph_;
};

// Why cuDNN has no engine for the graph, if that is so. A broken installation is an error instead.
std::string refusal_of(Graph& graph) {
  fe::error_t outcome = graph.validate();
  if (outcome.is_good()) outcome = graph.build_operation_graph(handle());
  if (outcome.is_good()) outcome = graph.create_execution_plans({fe::HeurMode_t::A});
  if (outcome.is_good())
    outcome = graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC}).check_support();
  const bool supported = outcome.is_good();
  if (supported) outcome = graph.build_plans();
  if (outcome.is_good()) return {};
  const std::string message = outcome.get_message();
  require(!supported && message.find("PREREQUISITE_MISSING") == std::string::npos,
          "cuDNN cannot build its attention, so it may be installed only in part; CUDNN_LOGLEVEL_DBG=2 says "
          "more. {:.600}",
          message);
  const size_t reason = message.find("Reason:");
  return message.empty() ? "cuDNN has no engine for it"
                         : message.substr(reason == std::string::npos ? 0 : reason);
}

// Of the piece that starts at `from`.
std::unordered_map<int64_t, void*> addresses(const AttentionCase& c, const AttentionPointers& at,
                                             Piece from) {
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
  return all;
}

}  // namespace

CudnnGraph build_cudnn_graph(const AttentionCase& c, int64_t workspace_limit) {
  handle();
  // A piece's softmax statistics must start on 16 bytes too.
  const Piece piece = piece_of(c, c.tokens % 4 == 0 ? workspace_limit : INT64_MAX);
  const auto graph = std::make_shared<Graph>();
  c.backward ? Builder(c, piece, *graph).backward() : Builder(c, piece, *graph).forward();
  if (std::string refusal = refusal_of(*graph); !refusal.empty()) return {.refusal = std::move(refusal)};
  return {
      [c, piece, graph, workspace_bytes = graph->get_workspace_size()](const AttentionPointers& pointers) {
        const Tensor workspace =
            Tensor::empty({round_up(workspace_bytes + 1, Allocator::kAlignment)}, DType::u8, Device::cuda);
        for (int64_t sample = 0; sample < c.batch; sample += piece.batch) {
          for (int64_t head = 0; head < c.key_heads; head += piece.key_heads) {
            auto all = addresses(c, pointers, {sample, head});
            compute_stream();  // the handle has it already, but the queue is counted
            fe::error_t outcome = graph->execute(handle(), all, workspace.data());
            if (outcome.is_bad()) fail("cuDNN's attention failed: {}", outcome.get_message());
          }
        }
      }};
}

}  // namespace mantissa::cuda
