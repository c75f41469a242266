# Debian has no Arrow, so its C++ libraries come from the pyarrow wheel. They need no Python once they are unpacked.
# The module that links to them is built beside them, and is loaded for the first Parquet file.

option(MANTISSA_PARQUET "Build the module that reads Parquet files" ON)
set(arrow_version 27.0.0)
set(arrow_soversion 2700)
set(arrow_folder "${PROJECT_BINARY_DIR}/arrow-${arrow_version}")
set(MANTISSA_MODULE_FOLDER "${arrow_folder}/pyarrow")
set(MANTISSA_ARROW_LIBRARIES
  "${MANTISSA_MODULE_FOLDER}/libparquet.so.${arrow_soversion}" "${MANTISSA_MODULE_FOLDER}/libarrow.so.${arrow_soversion}")

if(NOT MANTISSA_PARQUET)
  return()
endif()
if(NOT EXISTS "${MANTISSA_MODULE_FOLDER}/include")
  find_program(MANTISSA_PYTHON python3)
  execute_process(COMMAND "${MANTISSA_PYTHON}" -m pip install --quiet --no-deps --no-compile --only-binary :all:
    --target "${arrow_folder}" pyarrow==${arrow_version} ERROR_VARIABLE pip_errors)
endif()
if(NOT EXISTS "${MANTISSA_MODULE_FOLDER}/include")
  message(WARNING "Building without Parquet, since pip did not install pyarrow ${arrow_version}.\n${pip_errors}")
  return()
endif()
file(GLOB_RECURSE MANTISSA_ARROW_LICENCES "${arrow_folder}/*.dist-info/*LICENSE.txt" "${arrow_folder}/*.dist-info/*NOTICE.txt")

set(MANTISSA_PARQUET_TARGET mantissa_parquet)
add_library(mantissa_parquet MODULE data/records/arrow/parquet_module.cpp)
target_include_directories(mantissa_parquet SYSTEM PRIVATE "${MANTISSA_MODULE_FOLDER}/include")
target_include_directories(mantissa_parquet PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(mantissa_parquet PRIVATE mantissa_warnings nlohmann_json::nlohmann_json ${MANTISSA_ARROW_LIBRARIES})
target_compile_options(mantissa_parquet PRIVATE -O1)
set_target_properties(mantissa_parquet PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${MANTISSA_MODULE_FOLDER}" BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../pyarrow")  # the second is for the Python package
