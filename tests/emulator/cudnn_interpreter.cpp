#include "tests/emulator/cudnn_interpreter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "tests/emulator/elements.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/threads.h"

namespace mantissa::emulator {
namespace {

using Index = std::array<int64_t, 4>;

template <class Visit>
void for_each_index(const Index& sizes, const Visit& visit) {
  for (Index i{}; i[0] < sizes[0]; ++i[0]) {
    for (i[1] = 0; i[1] < sizes[1]; ++i[1]) {
      for (i[2] = 0; i[2] < sizes[2]; ++i[2]) {
        for (i[3] = 0; i[3] < sizes[3]; ++i[3]) visit(i);
      }
    }
  }
}

struct Array {
  explicit Array(const Descriptor& tensor) : uid(tensor.value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)) {
    const auto given = tensor.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
    if (given == CUDNN_DATA_HALF) type = CUDA_R_16F;
    if (given == CUDNN_DATA_BFLOAT16) type = CUDA_R_16BF;
    demand(tensor.at(CUDNN_ATTR_TENSOR_DIMENSIONS).count == 4 || tensor.flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE),
           "only cuDNN's scalars and tensors of four axes are emulated");

    std::ranges::copy(tensor.list<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS), sizes.begin());
    std::ranges::copy(tensor.list<int64_t>(CUDNN_ATTR_TENSOR_STRIDES), declared_strides.begin());
    // A virtual tensor has no real storage, and the frontend gives some of them overlapping strides. So the
    // interpreter lays virtual tensors out contiguously.
    strides = tensor.flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL)
                  ? Index{sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1}
                  : declared_strides;
  }

  int64_t offset(const Index& i) const {
    int64_t total = 0;
    for (size_t axis = 0; axis < i.size(); ++axis) total += sizes[axis] == 1 ? 0 : i[axis] * strides[axis];
    return total;
  }
  int64_t bytes() const {
    return (offset({sizes[0] - 1, sizes[1] - 1, sizes[2] - 1, sizes[3] - 1}) + 1) * bits_in(type) / 8;
  }
  float get(const Index& i) const { return read_element(data, type, offset(i)); }
  void put(const Index& i, double value) const {
    write_element(data, type, offset(i), static_cast<float>(value));
  }

  // Maps a head of `other` to a head of this array. If `other` has more heads, consecutive ones share a head.
  int64_t head_for(const Array& other, int64_t head) const { return head * sizes[1] / other.sizes[1]; }

  std::vector<float> matrix(int64_t batch, int64_t head, bool turned) const {
    std::vector<float> values(sizes[2] * sizes[3]);
    for_each_index({1, 1, sizes[2], sizes[3]}, [&](const Index& i) {
      values[turned ? i[3] * sizes[2] + i[2] : i[2] * sizes[3] + i[3]] = get({batch, head, i[2], i[3]});
    });
    return values;
  }

  int64_t uid;
  cudaDataType_t type = CUDA_R_32F;  // virtual indices and masks are also held as FP32
  Index sizes{1, 1, 1, 1}, strides{}, declared_strides{};
  void* data = nullptr;
};

double dot(const float* a, const float* b, int64_t count) {
  return std::transform_reduce(a, a + count, b, 0.0);
}

float pointwise(cudnnPointwiseMode_t mode, float x, float b, float condition) {
  switch (mode) {
    case CUDNN_POINTWISE_IDENTITY: return x;
    case CUDNN_POINTWISE_ADD: return x + b;
    case CUDNN_POINTWISE_SUB: return x - b;
    case CUDNN_POINTWISE_MUL: return x * b;
    case CUDNN_POINTWISE_DIV: return x / b;
    case CUDNN_POINTWISE_EXP: return std::exp(x);
    case CUDNN_POINTWISE_LOG: return std::log(x);
    case CUDNN_POINTWISE_CMP_GE: return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_CMP_GT: return x > b ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT: return condition != 0 ? x : b;
    default: die("this pointwise mode of cuDNN is not emulated");
  }
}

class Interpreter {
 public:
  Interpreter(Descriptor graph, const std::map<int64_t, void*>& addresses, bool wrong)
      : graph_(std::move(graph)), factor_(wrong ? 1.1F : 1) {
    for (const Descriptor* tensor : tensors_of(graph_)) {
      if (tensor->flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) continue;
      const Array array(*tensor);
      demand(addresses.contains(array.uid), "cuDNN has no address for tensor {}", array.uid);
      void* address = places_[array.uid] = addresses.at(array.uid);
      if (tensor->flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE)) {
        std::memcpy(own(array), address, array.bytes());
      } else {
        demand(is_on_device(address, array.bytes()), "cuDNN's tensor {} leaves its allocation on the device",
               array.uid);
        demand(reinterpret_cast<uintptr_t>(address) % 16 == 0, "cuDNN's tensor {} is not aligned to 16 bytes",
               array.uid);
      }
    }
  }

  void run() {
    for (const auto& operation : graph_.at(CUDNN_ATTR_OPERATIONGRAPH_OPS).descriptors) {
      operation_ = operation.get();
      switch (operation->type) {
        case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: multiply(); break;
        case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: map(); break;
        case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: reduce(); break;
        case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: reshape(); break;
        case CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR: attend(); break;
        default: die("this operation of cuDNN is not emulated");
      }
    }
  }

 private:
  void* own(const Array& array) {
    return places_[array.uid] = owned_.emplace_back(array.bytes(), std::byte{kPoison}).data();
  }

  Array array(Descriptor::Name role) {
    Array found((*operation_)[role]);
    found.data = places_.contains(found.uid) ? places_[found.uid] : own(found);
    return found;
  }

  void multiply() {
    const Array a = array(CUDNN_ATTR_OPERATION_MATMUL_ADESC);
    const Array b = array(CUDNN_ATTR_OPERATION_MATMUL_BDESC);
    const Array c = array(CUDNN_ATTR_OPERATION_MATMUL_CDESC);
    const int64_t depth = a.sizes[3];
    demand(b.sizes[2] == depth && c.sizes[2] == a.sizes[2] && c.sizes[3] == b.sizes[3],
           "the shapes of a cuDNN matmul do not fit");
    for_each_index({c.sizes[0], c.sizes[1], 1, 1}, [&](const Index& outer) {
      const std::vector<float> rows = a.matrix(outer[0], a.head_for(c, outer[1]), false);
      const std::vector<float> columns = b.matrix(outer[0], b.head_for(c, outer[1]), true);
      for_each_index({1, 1, c.sizes[2], c.sizes[3]}, [&](const Index& i) {
        c.put({outer[0], outer[1], i[2], i[3]},
              dot(&rows[i[2] * depth], &columns[i[3] * depth], depth) * factor_);
      });
    });
  }

  void map() {
    const Descriptor& function = (*operation_)[CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR];
    const auto mode = function.value<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    const Array x = array(CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    const Array y = array(CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
    if (mode == CUDNN_POINTWISE_GEN_INDEX) {
      const auto axis = function.value<int64_t>(CUDNN_ATTR_POINTWISE_AXIS);
      return for_each_index(y.sizes, [&](const Index& i) { y.put(i, static_cast<double>(i[axis])); });
    }
    const auto optional = [&](Descriptor::Name role) { return operation_->has(role) ? array(role) : x; };
    const Array b = optional(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
    const Array condition = optional(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
    for_each_index(y.sizes,
                   [&](const Index& i) { y.put(i, pointwise(mode, x.get(i), b.get(i), condition.get(i))); });
  }

  void reduce() {
    const auto kind = (*operation_)[CUDNN_ATTR_OPERATION_REDUCTION_DESC].value<cudnnReduceTensorOp_t>(
        CUDNN_ATTR_REDUCTION_OPERATOR);
    const bool adds = kind == CUDNN_REDUCE_TENSOR_ADD;
    demand(adds || kind == CUDNN_REDUCE_TENSOR_MAX, "this reduction of cuDNN is not emulated");
    const Array x = array(CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
    const Array y = array(CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
    Index group;
    std::ranges::transform(x.sizes, y.sizes, group.begin(), std::divides());
    for_each_index(y.sizes, [&](const Index& i) {
      double total = adds ? 0 : -INFINITY;
      for_each_index(group, [&](Index j) {
        for (size_t axis = 0; axis < j.size(); ++axis) j[axis] += i[axis] * group[axis];
        total = adds ? total + x.get(j) : std::fmax(total, x.get(j));
      });
      y.put(i, total);
    });
  }

  // Reads the input through the output's sizes and strides, which is how the frontend expresses a transpose.
  void reshape() {
    Array x = array(CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
    const Array y = array(CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
    x.sizes = y.sizes;
    x.strides = y.declared_strides;
    for_each_index(y.sizes, [&](const Index& i) { y.put(i, x.get(i)); });
  }

  // The frontend expresses unmasked attention as a single SDPA operation.
  void attend() {
    const Array q = array(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC);
    const Array k = array(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC);
    const Array v = array(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC);
    const Array out = array(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC);
    const Array statistics = array(CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC);
    const float scale = array(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC).get({}) * factor_;
    const int64_t size = q.sizes[3];
    const int64_t keys = k.sizes[2];
    for_each_index({q.sizes[0], q.sizes[1], 1, 1}, [&](Index i) {
      const std::vector<float> queries = q.matrix(i[0], i[1], false);
      const std::vector<float> key_rows = k.matrix(i[0], k.head_for(q, i[1]), false);
      const std::vector<float> value_columns = v.matrix(i[0], v.head_for(q, i[1]), true);
      for (std::vector<float> weights(keys); i[2] < q.sizes[2]; ++i[2]) {
        for (int64_t j = 0; j < keys; ++j)
          weights[j] = static_cast<float>(dot(&queries[i[2] * size], &key_rows[j * size], size) * scale);
        const float peak = std::ranges::max(weights);
        double total = 0;
        for (float& weight : weights) total += weight = std::exp(weight - peak);
        statistics.put(i, peak + std::log(total));
        for (i[3] = 0; i[3] < size; ++i[3])
          out.put(i, dot(weights.data(), &value_columns[i[3] * keys], keys) / total);
      }
    });
  }

  Descriptor graph_;
  const Descriptor* operation_ = nullptr;
  std::map<int64_t, void*> places_;
  std::vector<std::vector<std::byte>> owned_;
  float factor_;
};

}  // namespace

std::function<void()> bind_graph(const Descriptor& graph, const std::map<int64_t, void*>& addresses,
                                 bool wrong) {
  return [interpreter = std::make_shared<Interpreter>(graph, addresses, wrong)] { interpreter->run(); };
}

}  // namespace mantissa::emulator
