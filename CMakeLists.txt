cmake_minimum_required(VERSION 3.22)
project(Mantissa VERSION 0.1.0 LANGUAGES C CXX)

option(MANTISSA_BUILD_TESTS "Build the tests and the example recipes" ${PROJECT_IS_TOP_LEVEL})
option(MANTISSA_BUILD_BENCHMARKS "Build the kernel benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(MANTISSA_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)
include(cmake/build_flags.cmake)
include(cmake/public_headers.cmake)

file(GLOB library_sources CONFIGURE_DEPENDS
  core/*.cpp kernels/*.cpp kernels/cpu/*.cpp autograd/*.cpp nn/*.cpp optim/*.cpp parallel/*.cpp recipes/data/*.cpp)
add_library(mantissa_library STATIC ${library_sources})
add_library(Mantissa::mantissa ALIAS mantissa_library)
set_target_properties(mantissa_library PROPERTIES OUTPUT_NAME mantissa)
target_compile_features(mantissa_library PUBLIC cxx_std_20)
target_link_libraries(mantissa_library PRIVATE
  mantissa_internal Mantissa::onednn MPI::MPI_C OpenMP::OpenMP_CXX ZLIB::ZLIB)
mantissa_stage_public_headers(mantissa_library recipes/mantissa.h)

add_subdirectory(recipes)
if(MANTISSA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(MANTISSA_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
