find_package(GTest REQUIRED)
include(GoogleTest)

# Open MPI refuses root, and more ranks than cores, unless told.
set(launcher_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
list(JOIN launcher_environment " " launcher_words)

add_library(mantissa_test_flags INTERFACE)
target_link_libraries(mantissa_test_flags INTERFACE mantissa_internal mantissa_protos GTest::gtest ZLIB::ZLIB)
target_compile_options(mantissa_test_flags INTERFACE -O1)  # halves the time to build them

# One suite runs on every backend. It is compiled once, and linked with each of the files in backends/.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
file(GLOB shared_sources CONFIGURE_DEPENDS autograd/*.cpp inference/*.cpp kernels/*.cpp nn/*.cpp optim/*.cpp parallel/*.cpp
  precision/*.cpp quant/*.cpp train/*.cpp workflows/*.cpp models/transformer_test.cpp models/lora_test.cpp
  models/adapter_test.cpp models/packed_folder_test.cpp)
add_library(mantissa_shared_tests OBJECT ${support_sources} ${shared_sources})
target_link_libraries(mantissa_shared_tests PUBLIC mantissa_test_flags)
mantissa_precompile(mantissa_shared_tests nlohmann/json.hpp gtest/gtest.h)
set_property(SOURCE support/workspace.cpp PROPERTY COMPILE_DEFINITIONS
  MANTISSA_SOURCE_DIR="${PROJECT_SOURCE_DIR}" MANTISSA_MPIEXEC="${MPIEXEC_EXECUTABLE}"
  MANTISSA_LAUNCHER_ENVIRONMENT="${launcher_words}")

# Registers the tests of `program` that FILTER selects. Every rank runs those of the suites named Ranks*.
function(mantissa_register program)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PREFIX;LABEL;FILTER;SETTING" "RANKS")
  set(properties TIMEOUT 120 LABELS ${arg_LABEL})
  if(arg_SETTING)
    list(APPEND properties ENVIRONMENT ${arg_SETTING})
  endif()
  gtest_discover_tests(${program} NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
    TEST_PREFIX "${arg_PREFIX}" TEST_FILTER "${arg_FILTER}" PROPERTIES ${properties})
  foreach(ranks IN LISTS arg_RANKS)
    add_test(NAME ${arg_PREFIX}Ranks.${ranks}
      COMMAND "${MPIEXEC_EXECUTABLE}" -n ${ranks} $<TARGET_FILE:${program}> --gtest_filter=Ranks*)
    set_tests_properties(${arg_PREFIX}Ranks.${ranks} PROPERTIES TIMEOUT 200 LABELS ${arg_LABEL} PROCESSORS 2
      ENVIRONMENT "${launcher_environment}" SKIP_REGULAR_EXPRESSION "no GPU to test")
  endforeach()
endfunction()

file(GLOB cpu_sources CONFIGURE_DEPENDS *.cpp analysis/*.cpp chat/*.cpp cli/*.cpp core/*.cpp cpu/*.cpp data/*.cpp
  models/*.cpp tokenizer/*.cpp)
list(REMOVE_ITEM cpu_sources ${shared_sources})
add_executable(mantissa_tests backends/cpu.cpp ${cpu_sources})
target_link_libraries(mantissa_tests PRIVATE mantissa_shared_tests mantissa_library MPI::MPI_CXX Mantissa::onednn)
mantissa_precompile(mantissa_tests nlohmann/json.hpp gtest/gtest.h)
set_property(SOURCE data/records_test.cpp PROPERTY COMPILE_DEFINITIONS MANTISSA_HAS_PARQUET=$<TARGET_EXISTS:mantissa_parquet>)
mantissa_register(mantissa_tests LABEL cpu FILTER -Ranks* RANKS 2 3 4)
foreach(ranks 6 8)
  add_test(NAME RanksInAllAxes.${ranks}
    COMMAND "${MPIEXEC_EXECUTABLE}" -n ${ranks} $<TARGET_FILE:mantissa_tests> --gtest_filter=RanksInAllAxes.Random*)
  set_tests_properties(RanksInAllAxes.${ranks} PROPERTIES TIMEOUT 200 LABELS cpu PROCESSORS 2 ENVIRONMENT "${launcher_environment}")
endforeach()

# What a machine without nvcc gets.
add_executable(mantissa_without_cuda ../cli/main.cpp)
target_link_libraries(mantissa_without_cuda PRIVATE mantissa_commands mantissa_common mantissa_absent_cuda mantissa_protos)
set_target_properties(mantissa_without_cuda PROPERTIES OUTPUT_NAME mantissa RUNTIME_OUTPUT_DIRECTORY without-cuda)
add_dependencies(mantissa_tests mantissa mantissa_without_cuda train_transformer fit_surface shard_own_model
  fine_tune_qat classify_spirals compare_own_quantizer)

add_executable(record_linear programs/record_linear.cpp)  # for scripts/wheel-test
target_link_libraries(record_linear PRIVATE mantissa_internal mantissa_library)

# The first release's example programs, which never change, and each of its public headers on its own.
file(GLOB released_examples fixtures/v1/examples/*.cpp)
foreach(source IN LISTS released_examples)
  cmake_path(GET source STEM name)
  add_executable(v1_${name} "${source}")
  set_target_properties(v1_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")
  target_compile_options(v1_${name} PRIVATE -O0)
  target_link_libraries(v1_${name} PRIVATE Mantissa::mantissa)
  add_dependencies(mantissa_tests v1_${name})
endforeach()
file(STRINGS fixtures/v1/headers.txt released_headers)
list(TRANSFORM released_headers PREPEND "${PROJECT_BINARY_DIR}/include/mantissa/")
add_test(NAME Promise.EachReleasedHeaderCompilesAlone COMMAND "${CMAKE_CXX_COMPILER}" -std=c++20 -fsyntax-only -w
  -I "${PROJECT_BINARY_DIR}/include" -x c++ ${released_headers})
set_tests_properties(Promise.EachReleasedHeaderCompilesAlone PROPERTIES TIMEOUT 200 LABELS cpu)

add_subdirectory(fuzz)

find_program(MANTISSA_PYTHON python3)
if(MANTISSA_PYTHON)
  add_test(NAME GpuBudgets.Method COMMAND "${MANTISSA_PYTHON}" -B -m unittest discover -s budgets -t .
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/benchmarks")
  set_tests_properties(GpuBudgets.Method PROPERTIES TIMEOUT 120 LABELS cpu)
endif()

if(NOT MANTISSA_HAS_CUDA)
  add_test(NAME Cuda.NotBuilt COMMAND echo "Skipped: this build has no CUDA backend")
  set_tests_properties(Cuda.NotBuilt PROPERTIES SKIP_REGULAR_EXPRESSION Skipped LABELS gpu)
  return()
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp)
add_library(mantissa_cuda_tests OBJECT ${cuda_sources})
target_link_libraries(mantissa_cuda_tests PUBLIC mantissa_test_flags)

add_executable(mantissa_gpu_tests backends/gpu.cpp)
target_link_libraries(mantissa_gpu_tests PRIVATE mantissa_shared_tests mantissa_cuda_tests mantissa_library)
add_dependencies(mantissa_gpu_tests mantissa)
# In one process, since starting a GPU and its libraries takes seconds.
add_test(NAME Gpu.Suite COMMAND mantissa_gpu_tests --gtest_filter=-Ranks*)
set_tests_properties(Gpu.Suite PROPERTIES TIMEOUT 600 LABELS gpu SKIP_REGULAR_EXPRESSION "no GPU to test")
add_test(NAME Gpu.Ranks.2 COMMAND "${MPIEXEC_EXECUTABLE}" -n 2 $<TARGET_FILE:mantissa_gpu_tests> --gtest_filter=Ranks*)
set_tests_properties(Gpu.Ranks.2 PROPERTIES TIMEOUT 600 LABELS gpu SKIP_REGULAR_EXPRESSION "no GPU to test"
  ENVIRONMENT "${launcher_environment}")

add_subdirectory(deviceless)
add_subdirectory(emulator)
add_subdirectory(trace)
