# The Python package's extension module. `pip install .` builds the library too, unless MANTISSA_BUILD_TREE names a
# folder in which it has been built.

cmake_minimum_required(VERSION 3.22)
project(MantissaPython LANGUAGES CXX)

set(MANTISSA_BUILD_TREE "" CACHE PATH "A finished build of Mantissa, such as ../build")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

if(MANTISSA_BUILD_TREE)
  include(../cmake/dependencies.cmake)
  find_package(CUDAToolkit QUIET)
  include("${MANTISSA_BUILD_TREE}/BuiltTargets.cmake")
  set(built Built::)
  set(library Built::mantissa)
else()
  # pip hides the environment's packages through these variables, but the library's build needs pip itself and NVIDIA's.
  unset(ENV{PYTHONPATH})
  unset(ENV{PYTHONNOUSERSITE})
  set(MANTISSA_PYTHON "${Python_EXECUTABLE}" CACHE FILEPATH "The Python whose packages the library's build takes")
  add_subdirectory(.. library EXCLUDE_FROM_ALL)
  set(library mantissa_library)
endif()

# With weak references to MPI, the linker drops its library, and the module loads where there is none.
add_custom_command(OUTPUT weak_mpi.a DEPENDS ${library} VERBATIM
  COMMAND "${CMAKE_OBJCOPY}" --wildcard --weaken-symbol MPI_* --weaken-symbol ompi_* $<TARGET_FILE:${library}> weak_mpi.a)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${sources} "${CMAKE_CURRENT_BINARY_DIR}/weak_mpi.a")
target_link_libraries(_core PRIVATE $<TARGET_FILE:${built}mantissa_commands> "${CMAKE_CURRENT_BINARY_DIR}/weak_mpi.a"
  ${library} ${built}mantissa_internal ${built}mantissa_protos)
add_dependencies(_core ${built}mantissa_commands)
# Our copies of CUDA's runtime and of other libraries must not meet PyTorch's.
target_link_options(_core PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)

nanobind_add_stub(stubs MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)

install(TARGETS _core DESTINATION mantissa)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi" DESTINATION mantissa)
if(TARGET ${built}mantissa_parquet)
  install(FILES $<TARGET_FILE:${built}mantissa_parquet> DESTINATION mantissa)
endif()
