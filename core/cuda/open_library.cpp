#include <dlfcn.h>

#include <sstream>

#include "core/cuda/library.h"

namespace mantissa::cuda {

// The loader's own search comes first, and then the folders in which the build found the headers' libraries.
void* open_library(const std::string& file) {
  std::istringstream folders(MANTISSA_CUDA_LIBRARY_FOLDERS);
  void* handle = dlopen(file.c_str(), RTLD_NOW);
  for (std::string folder; handle == nullptr && std::getline(folders, folder, ':');) {
    handle = dlopen(folder.append("/").append(file).c_str(), RTLD_NOW);
  }
  return handle != nullptr ? handle : dlopen(file.c_str(), RTLD_NOW);  // leaves the first search's error
}

}  // namespace mantissa::cuda
