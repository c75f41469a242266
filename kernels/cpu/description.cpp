#include "kernels/cpu/description.h"

#include <fmt/format.h>
#include <hwy/targets.h>
#include <oneapi/dnnl/dnnl.h>

#include <fstream>

#include "kernels/cpu/onednn_gemm.h"

namespace mantissa::cpu {
namespace {

std::string processor_name() {
  std::ifstream table("/proc/cpuinfo");
  for (std::string line; std::getline(table, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  }
  return "unnamed";
}

}  // namespace

Description describe() {
  const int64_t usable = (hwy::SupportedTargets() & HWY_TARGETS) | HWY_STATIC_TARGET;
  const int64_t best = usable & -usable;
  const dnnl_version_t& version = *dnnl_version();
  return {processor_name(), best == HWY_AVX3 ? "AVX-512" : hwy::TargetName(best),
          std::string(bf16_instructions().value_or("none")),
          fmt::format("{}.{}.{}", version.major, version.minor, version.patch)};
}

}  // namespace mantissa::cpu
