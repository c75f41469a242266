find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(mantissa_test_support STATIC ${support_sources})
target_link_libraries(mantissa_test_support PUBLIC mantissa_library mantissa_internal GTest::gtest ZLIB::ZLIB)
target_compile_options(mantissa_test_support PUBLIC -O1)  # halves the time to build them
target_compile_definitions(mantissa_test_support PUBLIC
  MANTISSA_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
  MANTISSA_BINARY_DIR="${PROJECT_BINARY_DIR}"
  MANTISSA_MPIEXEC="${MPIEXEC_EXECUTABLE}")

# Open MPI refuses root, and more ranks than cores, unless told.
set(launcher_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
list(JOIN launcher_environment " " launcher_words)
target_compile_definitions(mantissa_test_support PRIVATE MANTISSA_LAUNCHER_ENVIRONMENT="${launcher_words}")

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
set(rank_sources ${test_sources})
list(FILTER rank_sources INCLUDE REGEX "_ranks_test\\.cpp$")
list(REMOVE_ITEM test_sources ${rank_sources})

add_executable(mantissa_tests ${test_sources})
target_link_libraries(mantissa_tests PRIVATE mantissa_test_support GTest::gtest_main)
add_dependencies(mantissa_tests mantissa train_transformer fit_surface)
gtest_discover_tests(mantissa_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

# Every rank runs each of these tests.
add_executable(mantissa_rank_tests ${rank_sources})
target_link_libraries(mantissa_rank_tests PRIVATE mantissa_test_support GTest::gtest_main)
foreach(ranks 2 3)
  add_test(NAME Ranks.${ranks} COMMAND "${MPIEXEC_EXECUTABLE}" -n ${ranks} $<TARGET_FILE:mantissa_rank_tests>)
  set_tests_properties(Ranks.${ranks} PROPERTIES ENVIRONMENT "${launcher_environment}" PROCESSORS 2 TIMEOUT 120)
endforeach()
