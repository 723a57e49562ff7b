add_torch_library(host attention.cpp attention_kernel.cpp linear.cpp linear_kernel.cpp norm.cpp
  rotary.cpp)

# Further copies of the kernels, which the ops pick where the CPU can run them.
if(is_x86)
  add_library(host_avx2 OBJECT attention_kernel.cpp linear_kernel.cpp)
  target_compile_definitions(host_avx2 PRIVATE BLOCKFP8_AVX2)
  target_compile_options(host_avx2 PRIVATE -mavx2 -mfma -mf16c)
  add_library(host_avx512 OBJECT linear_kernel.cpp)
  target_compile_definitions(host_avx512 PRIVATE BLOCKFP8_AVX512)
  target_compile_options(host_avx512 PRIVATE ${avx512})
  target_link_libraries(host PRIVATE host_avx2 host_avx512)
endif()
