# Enables CUDA with the nvcc from PyPI, if that is installed, as it is beside vLLM. CUDACXX or
# CMAKE_CUDA_COMPILER names another.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import files; \
      print(next(f.locate() for f in files('nvidia-cuda-nvcc') if f.name == 'nvcc'))"
    OUTPUT_VARIABLE nvcc OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(nvcc)
    set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "CUDA compiler")
    # This nvcc looks for its libraries in lib64, but the wheels put them in lib.
    cmake_path(SET wheel_libraries NORMALIZE ${nvcc}/../../lib)
    set(CMAKE_CUDA_FLAGS_INIT "-L${wheel_libraries}")
  endif()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # compile_for sets them, target by target
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

# Without the suffix, CUTLASS compiles its kernels to a body that only prints an error. The "f"
# takes in a whole family, such as sm103 and sm121. The PTX is kept, as nvcc does by default.
function(compile_for target)
  foreach(sm IN LISTS ARGN)
    if(sm STREQUAL 90)
      set(code 90a)
    elseif(sm MATCHES "^(100|120)$")
      set(code ${sm}f)
    else()
      message(FATAL_ERROR "BLOCKFP8_ARCHITECTURES takes 90, 100 and 120, not ${sm}")
    endif()
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_${code},code=[sm_${code},compute_${code}]>")
  endforeach()
endfunction()

# nvcc needs up to 4 GB for one CUTLASS kernel.
cmake_host_system_information(RESULT free_megabytes QUERY AVAILABLE_PHYSICAL_MEMORY)
math(EXPR nvcc_jobs "${free_megabytes} / 4096")
if(nvcc_jobs LESS 1)
  set(nvcc_jobs 1)
endif()
set_property(GLOBAL APPEND PROPERTY JOB_POOLS nvcc=${nvcc_jobs})
set(CMAKE_JOB_POOL_COMPILE nvcc)

find_python_package(CUTLASS_DIR cutlass_library)
shorten_paths(${CUTLASS_DIR} cutlass)
add_library(cutlass INTERFACE)
target_include_directories(cutlass SYSTEM INTERFACE ${CUTLASS_DIR}/source/include)
target_compile_options(cutlass INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
