# The simulator, as the libraries that it poses as. Nothing here is ever installed.
set(toolkit ${TORCH_DIR}/../nvidia/cu13)  # from torch's and vLLM's wheels
set(here ${CMAKE_CURRENT_SOURCE_DIR})
file(GLOB sources CONFIGURE_DEPENDS api/*.cpp instructions/*.cpp machine/*.cpp ptx/*.cpp)
add_custom_command(OUTPUT absent_functions.cpp DEPENDS absent_functions.sh
  COMMAND ${here}/absent_functions.sh ${CMAKE_CXX_COMPILER} ${toolkit}/include/cuda.h absent_functions.cpp)

add_library(gpusim SHARED ${sources} absent_functions.cpp)
set_target_properties(gpusim PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_STANDARD 20 CXX_VISIBILITY_PRESET default)
target_include_directories(gpusim BEFORE PRIVATE .)
target_include_directories(gpusim SYSTEM PRIVATE ${toolkit}/include)
# Rounding must be as written: under the mode that an instruction sets, and with nothing fused.
target_compile_options(gpusim PRIVATE -O2 -march=native -fvect-cost-model=dynamic -frounding-math
  -ffp-contract=off -fno-strict-aliasing -fno-semantic-interposition -Wno-missing-field-initializers)
target_link_options(gpusim PRIVATE LINKER:-Bsymbolic)
target_link_libraries(gpusim PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(test_libraries gpusim)
file(CREATE_LINK libcuda.so.1 ${CMAKE_CURRENT_BINARY_DIR}/libnvidia-ml.so.1 SYMBOLIC)

if(BLOCKFP8_CUDA)
  # The product's own objects, linked without the static CUDA runtime, which the simulator replaces.
  add_library(simulated_cuda MODULE $<TARGET_OBJECTS:cuda>)
  set_target_properties(simulated_cuda PROPERTIES
    PREFIX "_" OUTPUT_NAME cuda LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
  get_target_property(parts cuda LINK_LIBRARIES)
  target_link_directories(simulated_cuda PRIVATE ${TORCH_DIR}/lib)
  target_link_libraries(simulated_cuda PRIVATE ${parts})
  add_dependencies(gpusim simulated_cuda)
  add_subdirectory(kernels)
endif()
