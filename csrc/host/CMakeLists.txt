add_torch_library(host attention.cpp attention_kernel.cpp linear.cpp linear_kernel.cpp norm.cpp
  rotary.cpp)

# A second copy of the kernels, which the ops pick where the CPU can run it.
if(is_x86)
  add_library(host_avx2 OBJECT attention_kernel.cpp linear_kernel.cpp)
  target_compile_definitions(host_avx2 PRIVATE BLOCKFP8_AVX2)
  target_compile_options(host_avx2 PRIVATE -mavx2 -mfma -mf16c)
  target_link_libraries(host PRIVATE host_avx2)
endif()
