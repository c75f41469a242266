# Coverage guides the fuzzer only through the parsers, since it would slow the kernels many times over.
file(GLOB_RECURSE parser_sources "${PROJECT_SOURCE_DIR}/nn/*.cpp" "${PROJECT_SOURCE_DIR}/recipes/data/*.cpp"
  "${PROJECT_SOURCE_DIR}/parallel/checkpoint/*.cpp")
list(APPEND parser_sources "${PROJECT_SOURCE_DIR}/core/json.cpp" "${PROJECT_SOURCE_DIR}/core/safetensors.cpp")

add_library(mantissa_fuzz_targets OBJECT parsers.cpp)
target_link_libraries(mantissa_fuzz_targets PUBLIC mantissa_internal mantissa_protos)
target_compile_definitions(mantissa_fuzz_targets PRIVATE MANTISSA_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
if(MANTISSA_FUZZ)
  set_source_files_properties(${parser_sources} TARGET_DIRECTORY mantissa_common
    PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  add_executable(mantissa_fuzz)
  target_link_libraries(mantissa_fuzz PRIVATE mantissa_fuzz_targets mantissa_library)
  target_link_options(mantissa_fuzz PRIVATE -fsanitize=fuzzer)
endif()
