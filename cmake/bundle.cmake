# The target `mantissa_bundle` links gpu-check's programs again in bundle/, with kernels for more GPUs. It shares
# all other objects with the ordinary build, and is no part of it.

if(NOT MANTISSA_HAS_CUDA OR NOT MANTISSA_BUILD_TESTS OR NOT MANTISSA_BUILD_BENCHMARKS)
  add_custom_target(mantissa_bundle VERBATIM
    COMMAND "${CMAKE_COMMAND}" -E echo "The bundle needs a build with CUDA, the tests and the benchmarks"
    COMMAND "${CMAKE_COMMAND}" -E false)
  return()
endif()

set(architectures 80-real 89-real 90 ${MANTISSA_CUDA_ARCHITECTURES})
list(REMOVE_DUPLICATES architectures)
add_library(mantissa_bundle_kernels OBJECT EXCLUDE_FROM_ALL ${MANTISSA_KERNEL_SOURCES})
foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS INCLUDE_DIRECTORIES)
  set_property(TARGET mantissa_bundle_kernels PROPERTY ${property} "$<TARGET_PROPERTY:mantissa_cuda_device,${property}>")
endforeach()
target_compile_options(mantissa_bundle_kernels PRIVATE --compress-mode=size)
set_target_properties(mantissa_bundle_kernels PROPERTIES
  CUDA_ARCHITECTURES "${architectures}" EXPORT_COMPILE_COMMANDS OFF)

add_custom_target(mantissa_bundle)
foreach(program mantissa mantissa_gpu_tests mantissa_bandwidth mantissa_step)
  get_property(folder TARGET ${program} PROPERTY SOURCE_DIR)
  get_property(sources TARGET ${program} PROPERTY SOURCES)
  get_property(libraries TARGET ${program} PROPERTY LINK_LIBRARIES)
  list(TRANSFORM sources PREPEND "${folder}/" REGEX "^[^/$]")
  # These objects come first, so the linker takes no kernel from the library's archive.
  add_executable(${program}_bundled EXCLUDE_FROM_ALL ${sources} $<TARGET_OBJECTS:mantissa_bundle_kernels>)
  target_link_libraries(${program}_bundled PRIVATE ${libraries})
  # The file keeps the suffix. With the program's own name, Ninja would build it in place of that program.
  set_target_properties(${program}_bundled PROPERTIES LINKER_LANGUAGE CXX
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bundle" EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(mantissa_bundle ${program}_bundled)
endforeach()
