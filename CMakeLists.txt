cmake_minimum_required(VERSION 3.26)
project(blockfp8 LANGUAGES CXX)

option(BLOCKFP8_CUDA "Build the CUTLASS kernels (needs nvcc and nvidia-cutlass, but no GPU)" OFF)
set(BLOCKFP8_ARCHITECTURES "90;100;120" CACHE STRING "The families of GPUs to build them for")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc)
string(REGEX MATCH "x86_64|AMD64" is_x86 ${CMAKE_SYSTEM_PROCESSOR})
# GCC 12 warns about the deliberately undefined vectors in its own AVX-512 headers.
set(avx512 -mfma -mf16c -mavx512f -mavx512bw -mavx512vl -Wno-uninitialized -Wno-maybe-uninitialized)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)

# Sets `variable` to the folder of an installed Python package, without importing it.
function(find_python_package variable package)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT folder)
    message(FATAL_ERROR "The build needs the package ${package} in ${Python_EXECUTABLE}")
  endif()
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()

find_python_package(TORCH_DIR torch)

# Error messages hold __FILE__, and a library should not say where it was built.
function(shorten_paths folder name)
  set(option -fmacro-prefix-map=${folder}=${name})
  add_compile_options("$<IF:$<COMPILE_LANGUAGE:CUDA>,-Xcompiler=${option},${option}>")
endfunction()
shorten_paths(${PROJECT_SOURCE_DIR} blockfp8)
shorten_paths(${TORCH_DIR} torch)

# Only torch's stable ABI is used, so one build loads into torch 2.10 and every later release.
function(use_torch target)
  target_compile_definitions(${target} PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_include_directories(${target} SYSTEM PRIVATE ${TORCH_DIR}/include)
  target_link_directories(${target} PRIVATE ${TORCH_DIR}/lib)
  target_link_libraries(${target} PRIVATE torch_cpu)
endfunction()

# A library of torch ops, installed as blockfp8/_<name>.so.
function(add_torch_library name)
  add_library(${name} MODULE ${ARGN})
  use_torch(${name})
  set_target_properties(${name} PROPERTIES PREFIX "_")
  install(TARGETS ${name} DESTINATION blockfp8 COMPONENT ${name})
endfunction()

add_subdirectory(csrc/cpu)
add_subdirectory(csrc/host)
if(BLOCKFP8_CUDA)
  include(csrc/cuda/toolchain.cmake)
  add_subdirectory(csrc/cuda)
endif()
add_subdirectory(tests/native EXCLUDE_FROM_ALL)
add_subdirectory(tests/gpusim EXCLUDE_FROM_ALL)
