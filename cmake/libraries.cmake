# The library is `mantissa_common` with one of three backends for Device::cuda: the real one, none, or the tests'
# emulated one. So everything else is compiled once.

add_library(mantissa_protos STATIC train/checkpoint/manifest.proto
  workflows/proto/event.proto workflows/proto/recipe.proto workflows/proto/train_config.proto)
protobuf_generate(TARGET mantissa_protos PROTOC_OUT_DIR "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/generated")
target_include_directories(mantissa_protos SYSTEM PUBLIC "${PROJECT_BINARY_DIR}/generated")
target_link_libraries(mantissa_protos PUBLIC protobuf::libprotobuf)

set(folders core kernels kernels/cpu precision autograd nn tokenizer chat chat/jinja data data/records models
  models/families models/hf optim parallel train train/checkpoint inference quant quant/gguf analysis analysis/estimates workflows)
list(TRANSFORM folders APPEND /*.cpp)
file(GLOB common_sources CONFIGURE_DEPENDS ${folders}
  kernels/cuda/cudnn_workspace.cpp kernels/cuda/gemm_route.cpp)  # which `plan` asks on any machine
add_library(mantissa_common OBJECT ${common_sources})
set(linked_libraries fmt::fmt hwy::hwy protobuf::libprotobuf MPI::MPI_CXX OpenMP::OpenMP_CXX ZLIB::ZLIB
  Mantissa::onednn Mantissa::xxhash Mantissa::pcre2 Mantissa::utf8proc Mantissa::csv Mantissa::zstd ${CMAKE_DL_LIBS})
target_link_libraries(mantissa_common PUBLIC mantissa_internal mantissa_protos ${linked_libraries})
mantissa_precompile(mantissa_common)
set_source_files_properties(workflows/run.cpp PROPERTIES COMPILE_DEFINITIONS MANTISSA_VERSION="${PROJECT_VERSION}")
file(RELATIVE_PATH modules_from_programs "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}/mantissa")
set_property(SOURCE data/records/parquet_reader.cpp PROPERTY COMPILE_DEFINITIONS
  MANTISSA_MODULES_FROM_PROGRAMS="${modules_from_programs}" MANTISSA_BUILT_MODULES="${MANTISSA_MODULE_FOLDER}")
# These folders do no arithmetic on tensors, and their JSON and Protobuf code is slow to optimise. Clang refuses
# a precompiled header that was made at another level.
file(GLOB bookkeeping_sources workflows/*.cpp analysis/*.cpp models/families/*.cpp models/hf/*_config.cpp
  models/hf/*_json.cpp tokenizer/folder_files.cpp chat/*.cpp chat/jinja/*.cpp)
set_property(SOURCE ${bookkeeping_sources} APPEND PROPERTY COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-O1>)

add_library(mantissa_absent_cuda OBJECT EXCLUDE_FROM_ALL parallel/cuda/absent.cpp)
target_link_libraries(mantissa_absent_cuda PRIVATE mantissa_internal)

if(MANTISSA_HAS_CUDA)
  file(GLOB host_sources CONFIGURE_DEPENDS core/cuda/*.cpp kernels/cuda/*.cpp parallel/cuda/*.cpp)
  list(FILTER host_sources EXCLUDE REGEX "/(absent|cudnn_workspace|gemm_route|open_library)\\.cpp$")
  add_library(mantissa_cuda_host OBJECT ${host_sources})
  target_link_libraries(mantissa_cuda_host PRIVATE mantissa_internal mantissa_cuda_headers)
  # It runs once for each shape, and optimising cuDNN's frontend takes minutes.
  set_source_files_properties(kernels/cuda/cudnn_graph.cpp PROPERTIES COMPILE_OPTIONS -O0)

  file(GLOB MANTISSA_KERNEL_SOURCES CONFIGURE_DEPENDS kernels/cuda/*.cu)
  add_library(mantissa_cuda_device OBJECT ${MANTISSA_KERNEL_SOURCES})
  target_include_directories(mantissa_cuda_device PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_options(mantissa_cuda_device PRIVATE
    --expt-relaxed-constexpr -lineinfo
    --fmad=false -Xcompiler=-ffp-contract=off  # codecs and scales must round as they are written
    $<$<BOOL:${MANTISSA_WERROR}>:-Werror=all-warnings>)
  set_target_properties(mantissa_cuda_device PROPERTIES
    CUDA_ARCHITECTURES "${MANTISSA_CUDA_ARCHITECTURES}"
    EXPORT_COMPILE_COMMANDS OFF)  # clang-tidy reads these files as the emulator compiles them

  add_library(mantissa_library STATIC core/cuda/open_library.cpp
    $<TARGET_OBJECTS:mantissa_cuda_host> $<TARGET_OBJECTS:mantissa_cuda_device>)
  target_compile_definitions(mantissa_library PRIVATE MANTISSA_CUDA_LIBRARY_FOLDERS="${MANTISSA_CUDA_LIBRARY_FOLDERS}")
  target_link_libraries(mantissa_library PRIVATE "$<BUILD_INTERFACE:CUDA::cudart_static>"
    "$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}/mantissa/libcudart_static.a>"
    Threads::Threads rt ${CMAKE_DL_LIBS})
  set_target_properties(mantissa_library PROPERTIES LINKER_LANGUAGE CXX)
else()
  add_library(mantissa_library STATIC $<TARGET_OBJECTS:mantissa_absent_cuda>)
endif()

# One archive holds all of our code.
target_sources(mantissa_library PRIVATE $<TARGET_OBJECTS:mantissa_common> $<TARGET_OBJECTS:mantissa_protos>)
target_link_libraries(mantissa_library PRIVATE "$<BUILD_INTERFACE:mantissa_internal>" ${linked_libraries})
if(TARGET mantissa_parquet)
  add_dependencies(mantissa_library mantissa_parquet)
endif()
add_library(Mantissa::mantissa ALIAS mantissa_library)
set_target_properties(mantissa_library PROPERTIES OUTPUT_NAME mantissa EXPORT_NAME mantissa)
target_compile_features(mantissa_library PUBLIC cxx_std_20)
mantissa_stage_public_headers(mantissa_library recipes/mantissa.h)
