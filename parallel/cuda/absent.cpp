// Takes the place of every cuda/ folder in a build without nvcc.
#include "core/check.h"
#include "core/gpu.h"
#include "core/gpu_defects.h"
#include "kernels/asymmetric.h"
#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/embedding.h"
#include "kernels/gemm.h"
#include "kernels/hadamard.h"
#include "kernels/indexing.h"
#include "kernels/layout.h"
#include "kernels/lean.h"
#include "kernels/norm.h"
#include "kernels/optimizer.h"
#include "kernels/paged_attention.h"
#include "kernels/quantize.h"
#include "kernels/random.h"
#include "kernels/reduce.h"
#include "kernels/sampling.h"
#include "kernels/softmax.h"
#include "parallel/nccl_communicator.h"

namespace mantissa {
namespace {

[[noreturn]] void refuse() { fail("no CUDA device can be used: {}", cuda::survey().problem); }

}  // namespace

const cuda::Survey& cuda::survey() {
  static const Survey kNothing{.problem = "this build has no CUDA backend, which needs nvcc"};
  return kNothing;
}

std::vector<cuda::LibraryReport> cuda::survey_libraries() { return {}; }
std::vector<std::string> cuda::describe_defects() { return {}; }
void cuda::use_gpu(int /*index*/) { refuse(); }
void cuda::on_stream(void* /*stream*/, FunctionRef<void()> /*work*/) { refuse(); }
const cuda::Gpu& cuda::gpu() { refuse(); }
DeviceRuntime& cuda::runtime() { refuse(); }
std::shared_ptr<const Communicator> nccl_world(const std::shared_ptr<const Communicator>& /*host*/) {
  refuse();
}

namespace kernels {

const AsymmetricKernels& AsymmetricKernels::cuda() { refuse(); }
const AttentionKernels& AttentionKernels::cuda() { refuse(); }
const ElementwiseKernels& ElementwiseKernels::cuda() { refuse(); }
const EmbeddingKernels& EmbeddingKernels::cuda() { refuse(); }
const GemmKernels& GemmKernels::cuda() { refuse(); }
const HadamardKernels& HadamardKernels::cuda() { refuse(); }
const IndexingKernels& IndexingKernels::cuda() { refuse(); }
const LayoutKernels& LayoutKernels::cuda() { refuse(); }
const LeanKernels& LeanKernels::cuda() { refuse(); }
const NormKernels& NormKernels::cuda() { refuse(); }
const OptimizerKernels& OptimizerKernels::cuda() { refuse(); }
const PagedAttentionKernels& PagedAttentionKernels::cuda() { refuse(); }
const QuantizeKernels& QuantizeKernels::cuda() { refuse(); }
const RandomKernels& RandomKernels::cuda() { refuse(); }
const ReduceKernels& ReduceKernels::cuda() { refuse(); }
const SamplingKernels& SamplingKernels::cuda() { refuse(); }
const SoftmaxKernels& SoftmaxKernels::cuda() { refuse(); }

}  // namespace kernels
}  // namespace mantissa
