# Coverage guides the fuzzer only through the parsers, since it would slow the kernels many times over.
set(patterns tokenizer/*.cpp chat/*.cpp data/*.cpp models/*.cpp train/checkpoint/*.cpp core/config_keys.cpp
  core/json.cpp core/safetensors.cpp analysis/run_*.cpp workflows/*.cpp)
list(TRANSFORM patterns PREPEND "${PROJECT_SOURCE_DIR}/")
file(GLOB_RECURSE parser_sources ${patterns})

add_library(mantissa_fuzz_targets OBJECT parsers.cpp ../../server/call.cpp)
target_link_libraries(mantissa_fuzz_targets PUBLIC mantissa_internal mantissa_protos)
target_compile_definitions(mantissa_fuzz_targets PRIVATE MANTISSA_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
if(MANTISSA_FUZZ)
  set_source_files_properties(${parser_sources} TARGET_DIRECTORY mantissa_common
    PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  set_property(SOURCE ../../server/call.cpp PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  add_executable(mantissa_fuzz)
  target_link_libraries(mantissa_fuzz PRIVATE mantissa_fuzz_targets mantissa_library)
  target_link_options(mantissa_fuzz PRIVATE -fsanitize=fuzzer)
endif()
