find_package(Boost REQUIRED COMPONENTS context)

# Here the .cu files are plain C++.
set_source_files_properties(${MANTISSA_KERNEL_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(mantissa_emulated_kernels OBJECT ${MANTISSA_KERNEL_SOURCES})
target_link_libraries(mantissa_emulated_kernels PRIVATE mantissa_internal mantissa_cuda_headers)
target_compile_options(mantissa_emulated_kernels PRIVATE -O2 "SHELL:-include tests/emulator/device_code.h"
  -fsanitize=alignment -fsanitize-undefined-trap-on-error)  # a GPU faults where x86 forgives

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
list(REMOVE_ITEM sources ${test_sources})
add_library(mantissa_emulator OBJECT ${sources})
target_link_libraries(mantissa_emulator PUBLIC mantissa_internal mantissa_cuda_headers Boost::context MPI::MPI_CXX ${CMAKE_DL_LIBS})
target_compile_options(mantissa_emulator PRIVATE -O2)

set(emulated_library mantissa_common mantissa_cuda_host mantissa_emulated_kernels mantissa_emulator)
add_executable(mantissa_emulated ../../cli/main.cpp)
target_link_libraries(mantissa_emulated PRIVATE mantissa_commands mantissa_protos ${emulated_library})
add_executable(mantissa_emulated_tests ../backends/emulated.cpp ${test_sources})
target_link_libraries(mantissa_emulated_tests PRIVATE mantissa_shared_tests mantissa_cuda_tests ${emulated_library})
add_dependencies(mantissa_emulated_tests mantissa_emulated)
set_target_properties(mantissa_emulated PROPERTIES OUTPUT_NAME mantissa)
# The stand-ins are found by dlsym, as the real libraries are.
set_target_properties(mantissa_emulated mantissa_emulated_tests PROPERTIES ENABLE_EXPORTS ON)

# An overrun shows only where each tensor is an allocation of its own. Whole runs test the caching allocator.
set(whole_runs "Every/Training.*:*Program.*:Steady*:Inference.AGpuReplays*")
mantissa_register(mantissa_emulated_tests PREFIX Emulated. LABEL cuda-emulated FILTER ${whole_runs} RANKS 2 3 4)
mantissa_register(mantissa_emulated_tests PREFIX Emulated. LABEL cuda-emulated FILTER -Ranks*:${whole_runs}
  SETTING MANTISSA_CUDA_NO_CACHE=1)
foreach(capability 80 100)
  mantissa_register(mantissa_emulated_tests PREFIX Emulated.sm_${capability}. LABEL cuda-emulated
    FILTER On/Gemm.*:Every/Preset.*:FourBit*:Routes.* SETTING EMULATED_SM=${capability})
endforeach()
# Blackwell has instructions that convert to FP4.
mantissa_register(mantissa_emulated_tests PREFIX Emulated.sm_100. LABEL cuda-emulated
  FILTER Twins.Cast* SETTING EMULATED_SM=100)
foreach(capability 89 103 120)
  mantissa_register(mantissa_emulated_tests PREFIX Emulated.sm_${capability}. LABEL cuda-emulated
    FILTER On/Gemm.*:Routes.* SETTING EMULATED_SM=${capability})
endforeach()
# Our attention must fit the 99 KiB of shared memory that sm_89 and sm_120 have.
mantissa_register(mantissa_emulated_tests PREFIX Emulated.sm_120. LABEL cuda-emulated
  FILTER On/Attention.Matches* SETTING EMULATED_SM=120)
