# Libraries that only tests load. They stay in the build folder and are never installed.
add_custom_target(test_libraries)

if(is_x86)
  # The cpu backend with its AVX-512 and AMX instructions emulated, for machines that lack them.
  set(cpu ${PROJECT_SOURCE_DIR}/csrc/cpu)
  add_library(emulated_avx512 MODULE
    ${cpu}/amx.cpp ${cpu}/avx512_bf16.cpp ${cpu}/avx512_fp32.cpp ${cpu}/bindings.cpp ${cpu}/blocks.cpp
    ${cpu}/layers.cpp ${cpu}/q3k_search.cpp emulated/other_variants.cpp)
  use_torch(emulated_avx512)
  target_include_directories(emulated_avx512 PRIVATE emulated)
  target_compile_options(emulated_avx512 PRIVATE
    -O1 -Wno-psabi -DBLOCKFP8_AMX "-D__builtin_cpu_supports(feature)=true")
  add_dependencies(test_libraries emulated_avx512)
endif()

add_executable(division division.cpp)
target_compile_options(division PRIVATE -march=native -ffp-contract=off)
add_dependencies(test_libraries division)
