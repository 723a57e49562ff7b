# Only these files may use wider instructions; bindings.cpp calls them where the CPU has those.
add_library(cpu_kernels OBJECT portable.cpp)
if(is_x86)
  target_sources(cpu_kernels PRIVATE avx2.cpp avx512_fp32.cpp avx512_bf16.cpp)
  set_source_files_properties(avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(avx512_fp32.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512vnni")
  set_source_files_properties(avx512_bf16.cpp PROPERTIES COMPILE_OPTIONS
    "${avx512};-mavx512vnni;-mavx512vbmi;-mavx512bf16")
endif()
target_include_directories(cpu_kernels SYSTEM PUBLIC ${TORCH_DIR}/include)
# Lets the compiler vectorise selects. No result changes: only floating-point traps are given up.
target_compile_options(cpu_kernels PUBLIC -fno-trapping-math)

add_torch_library(cpu bindings.cpp blocks.cpp layers.cpp q3k_search.cpp)
# Fused multiply-adds would give other bytes on other CPUs.
set_source_files_properties(q3k_search.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(cpu PRIVATE cpu_kernels)
if(is_x86)
  add_library(q3k_search_avx2 OBJECT q3k_search.cpp)
  target_compile_options(q3k_search_avx2 PRIVATE -mavx2 -fno-trapping-math)
  target_include_directories(q3k_search_avx2 SYSTEM PRIVATE ${TORCH_DIR}/include)
  target_link_libraries(cpu PRIVATE q3k_search_avx2)
endif()
