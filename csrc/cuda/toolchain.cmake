# Enables CUDA with the nvcc that comes with vLLM's wheels, which matches torch's CUDA version.
# CUDACXX or CMAKE_CUDA_COMPILER names another.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  cmake_path(GET TORCH_DIR PARENT_PATH site_packages)
  file(GLOB wheel_nvcc ${site_packages}/nvidia/cu*/bin/nvcc)
  if(wheel_nvcc)
    list(POP_BACK wheel_nvcc nvcc)
    set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "CUDA compiler")
    # This nvcc looks for its libraries in lib64, but the wheels put them in lib.
    cmake_path(SET wheel_libraries NORMALIZE ${nvcc}/../../lib)
    set(CMAKE_CUDA_FLAGS_INIT "-L${wheel_libraries}")
  endif()
endif()

# Without the "a", CUTLASS compiles its Hopper kernels to a body that only prints an error.
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

# nvcc needs up to 4 GB for one CUTLASS kernel.
cmake_host_system_information(RESULT free_megabytes QUERY AVAILABLE_PHYSICAL_MEMORY)
math(EXPR nvcc_jobs "${free_megabytes} / 4096")
if(nvcc_jobs LESS 1)
  set(nvcc_jobs 1)
endif()
set_property(GLOBAL APPEND PROPERTY JOB_POOLS nvcc=${nvcc_jobs})
set(CMAKE_JOB_POOL_COMPILE nvcc)

find_python_package(CUTLASS_DIR cutlass_library)
add_library(cutlass INTERFACE)
target_include_directories(cutlass SYSTEM INTERFACE ${CUTLASS_DIR}/source/include)
# GDC compiles in the waits that make it safe to start a GEMM while its quantizer still runs.
target_compile_definitions(cutlass INTERFACE CUTLASS_ENABLE_GDC_FOR_SM90)
target_compile_options(cutlass INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
