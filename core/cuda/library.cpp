#include "core/cuda/library.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "core/check.h"
#include "core/gpu.h"

namespace mantissa::cuda {
namespace {

constexpr int kCudaMajor = CUDART_VERSION / 1000;

// Versions are major × 10000 + minor × 100 + patch in all three.
struct Requirement {
  const char* name;
  std::string file, package;
  const char* version_function;
  int oldest;
};

Library load(const Requirement& wanted, int (*read_version)(void* function)) {
  const std::string remedy = fmt::format(
      "install it (pip install -U {}) and put its lib folder on LD_LIBRARY_PATH, or use --device cpu",
      wanted.package);
  void* handle = open_library(wanted.file);
  if (handle == nullptr) {
    const char* reason = dlerror();
    fail("{} cannot be loaded ({}); {}", wanted.name, reason != nullptr ? reason : wanted.file, remedy);
  }
  Library library(wanted.name, handle);
  void* function = library.address_of(wanted.version_function);
  const int version = read_version(function);
  library.version = fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  if (Dl_info origin{}; dladdr(function, &origin) != 0) library.path = origin.dli_fname;
  require(version >= wanted.oldest, "{} {} in {} is too old, since {}.{} is needed; {}", wanted.name,
          library.version, library.path, wanted.oldest / 10000, wanted.oldest / 100 % 100, remedy);
  return library;
}

int returned_version(void* function) { return static_cast<int>(reinterpret_cast<size_t (*)()>(function)()); }

int written_version(void* function) {
  int version = 0;
  reinterpret_cast<int (*)(int*)>(function)(&version);
  return version;
}

}  // namespace

const Library& Library::cublaslt() {
  static const Library kLoaded = load({"cuBLASLt", fmt::format("libcublasLt.so.{}", kCudaMajor),
                                       "nvidia-cublas", "cublasLtGetVersion", 130000},
                                      returned_version);
  return kLoaded;
}

const Library& Library::cudnn() {
  static const Library kLoaded = [] {
    // cuDNN compiles its attention with NVRTC, and would not look for it where we do.
    const std::string nvrtc = fmt::format("libnvrtc.so.{}", kCudaMajor);
    require(open_library(nvrtc) != nullptr,
            "cuDNN needs {}, which cannot be loaded; install it (pip install -U nvidia-cuda-nvrtc) and put "
            "its lib folder on LD_LIBRARY_PATH, or use --device cpu",
            nvrtc);
    // Before 9.16, backward needs a padding mask for most lengths, and its frontend a second CUDA runtime.
    // That mask is copied from memory which a CUDA graph would outlive.
    return load(
        {"cuDNN", "libcudnn.so.9", fmt::format("nvidia-cudnn-cu{}", kCudaMajor), "cudnnGetVersion", 91600},
        returned_version);
  }();
  return kLoaded;
}

const Library& Library::nccl() {
  static const Library kLoaded =
      load({"NCCL", "libnccl.so.2", fmt::format("nvidia-nccl-cu{}", kCudaMajor), "ncclGetVersion", 22700},
           written_version);
  return kLoaded;
}

void* Library::address_of(const char* function) const {
  void* address = dlsym(handle_, function);
  require(address != nullptr, "{} is too old: it lacks {}", name_, function);
  return address;
}

std::vector<LibraryReport> survey_libraries() {
  std::vector<LibraryReport> reports;
  for (const auto& [name, loaded] :
       {std::pair{"cuBLASLt", &Library::cublaslt}, {"cuDNN", &Library::cudnn}, {"NCCL", &Library::nccl}}) {
    try {
      reports.push_back({name, loaded().version, loaded().path});
    } catch (const Error& error) {
      reports.push_back({.name = name, .problem = error.what()});
    }
  }
  return reports;
}

}  // namespace mantissa::cuda
