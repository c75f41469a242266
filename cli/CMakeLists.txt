file(GLOB command_sources CONFIGURE_DEPENDS *.cpp ../server/*.cpp)
list(FILTER command_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(mantissa_commands STATIC ${command_sources})
target_compile_definitions(mantissa_commands PRIVATE MANTISSA_VERSION="${PROJECT_VERSION}")
target_link_libraries(mantissa_commands PRIVATE mantissa_internal mantissa_protos CLI11::CLI11 Boost::headers)
target_compile_options(mantissa_commands PRIVATE -O1)  # the work is done in the library
mantissa_precompile(mantissa_commands nlohmann/json.hpp)
# Asio would otherwise include Boost.DateTime, which we do not use and whose older versions Clang rejects.
set_property(SOURCE ../server/http.cpp PROPERTY COMPILE_DEFINITIONS BOOST_ASIO_DISABLE_BOOST_DATE_TIME)
add_executable(mantissa main.cpp)
target_link_libraries(mantissa PRIVATE mantissa_commands mantissa_library mantissa_internal)
set_target_properties(mantissa PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
