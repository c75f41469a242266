#include "kernels/cpu/onednn_gemm.h"

#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>

#include "core/check.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/team.h"
#include "kernels/quantize.h"

namespace mantissa::cpu {
namespace {

using DataType = dnnl::memory::data_type;

// Each instruction set's value has the bits of those that it includes.
bool has_instructions(dnnl::cpu_isa wanted) {
  const auto bits = static_cast<unsigned>(wanted);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// The elements times their block scales, without the tensor scale.
Tensor decoded(QuantizedTensor matrix, DType dtype) {
  if (matrix.codes.dtype() == dtype) return matrix.codes;
  matrix.tensor_scale = {};
  return kernels::dequantize(matrix, dtype);
}

// One tile's product: its sizes, then each operand's strides, then the operands' element size.
using Problem = std::array<int64_t, 8>;

// A single-threaded matmul into a dense FP32 tile.
class Matmul {
 public:
  explicit Matmul(const Problem& problem) {
    const auto [rows, columns, depth, a_row, a_step, b_step, b_column, size] = problem;
    const DataType type = size == 2 ? DataType::bf16 : DataType::f32;
    const dnnl::memory::desc a({rows, depth}, type, dnnl::memory::dims{a_row, a_step});
    const dnnl::memory::desc b({depth, columns}, type, dnnl::memory::dims{b_step, b_column});
    const dnnl::memory::desc c({rows, columns}, DataType::f32, dnnl::memory::format_tag::ab);
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // so that the allocator counts it
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);        // whatever the environment says
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc plan(engine(), a, b, c, attributes);
#else
    const dnnl::matmul::primitive_desc plan(dnnl::matmul::desc(a, b, c), attributes, engine());
#endif
    primitive_ = dnnl::matmul(plan);
    workspace_floats_ = ceil_div(static_cast<int64_t>(plan.scratchpad_desc().get_size()), sizeof(float));
    for (const auto& [role, layout] : {std::pair{DNNL_ARG_SRC, a},
                                       {DNNL_ARG_WEIGHTS, b},
                                       {DNNL_ARG_DST, c},
                                       {DNNL_ARG_SCRATCHPAD, plan.scratchpad_desc()}}) {
      arguments_.emplace(role, dnnl::memory(layout, engine(), DNNL_MEMORY_NONE));
    }
  }

  int64_t workspace_floats() const { return workspace_floats_; }

  void run(std::byte* a, std::byte* b, float* product, float* workspace) {
    arguments_[DNNL_ARG_SRC].set_data_handle(a);
    arguments_[DNNL_ARG_WEIGHTS].set_data_handle(b);
    arguments_[DNNL_ARG_DST].set_data_handle(product);
    arguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(workspace);
    primitive_.execute(stream_, arguments_);
    stream_.wait();
  }

 private:
  static const dnnl::engine& engine() {
    static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
    return kEngine;
  }

  dnnl::stream stream_{engine()};
  dnnl::matmul primitive_;
  std::unordered_map<int, dnnl::memory> arguments_;
  int64_t workspace_floats_ = 0;
};

Matmul& matmul_for(const Problem& problem) {
  constexpr size_t kMostRemembered = 256;
  thread_local std::map<Problem, Matmul> known;
  if (known.size() >= kMostRemembered && !known.contains(problem)) known.clear();
  try {
    return known.try_emplace(problem, problem).first->second;
  } catch (const dnnl::error& error) {
    fail("oneDNN cannot multiply [{0}, {2}] by [{2}, {1}]: {3}", problem[0], problem[1], problem[2],
         error.what());
  }
}

}  // namespace

std::optional<std::string_view> bf16_instructions() {
  if (has_instructions(dnnl::cpu_isa::avx512_core_amx)) return "AMX";
  if (has_instructions(dnnl::cpu_isa::avx512_core_bf16)) return "AVX512-BF16";
  return std::nullopt;
}

bool onednn_multiplies(DType dtype) {
  return dtype == DType::fp32 || (dtype == DType::bf16 && has_instructions(dnnl::cpu_isa::avx512_core));
}

void onednn_multiply(const QuantizedTensor& a, const QuantizedTensor& b, const kernels::GemmOptions& options,
                     DType dtype, FunctionRef<void(const Tile&, float*)> finish) {
  const Tensor left = decoded(a, dtype);
  const Tensor right = decoded(b, dtype);
  const int64_t rows = options.transpose_a ? a.columns : a.rows;
  const int64_t columns = options.transpose_b ? b.rows : b.columns;
  const int64_t depth = options.transpose_a ? a.rows : a.columns;
  const int64_t a_row = options.transpose_a ? 1 : a.columns;
  const int64_t a_step = options.transpose_a ? a.columns : 1;
  const int64_t b_step = options.transpose_b ? 1 : b.columns;
  const int64_t b_column = options.transpose_b ? b.columns : 1;
  const int64_t size = size_of(dtype);
  const TileRules rules{.row_step = 32, .max_rows = 512, .column_step = 64, .max_columns = 512};
  with_team([&] {
    for_each_tile(rows, columns, depth, rules, [&](const Tile& tile) {
      Matmul& matmul = matmul_for({tile.rows, tile.columns, depth, a_row, a_step, b_step, b_column, size});
      const auto [product, workspace] = scratch(tile.rows * tile.columns, matmul.workspace_floats());
      matmul.run(left.data() + tile.first_row * a_row * size,
                 right.data() + tile.first_column * b_column * size, product, workspace);
      finish(tile, product);
    });
  });
}

}  // namespace mantissa::cpu
