# Everything here is a Debian or Ubuntu package; scripts/install-packages installs them.

include("${CMAKE_CURRENT_LIST_DIR}/link_dependencies.cmake")
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)  # only the headers of Beast and Asio, for `serve`
