include("${CMAKE_CURRENT_LIST_DIR}/link_dependencies.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/MantissaTargets.cmake")
