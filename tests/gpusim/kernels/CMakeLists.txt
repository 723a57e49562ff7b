# Programs that test the simulator itself. They are ordinary CUDA programs, and run on a card too.
function(add_cuda_program name source sm)
  add_executable(${name} ${source})
  compile_for(${name} ${sm})
  set_target_properties(${name} PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(${name} PRIVATE ${toolkit}/lib/libcudart.so.13)
  add_dependencies(test_libraries ${name})
endfunction()

add_cuda_program(planted_faults planted_faults.cu 90)

foreach(sm IN LISTS BLOCKFP8_ARCHITECTURES)
  add_cuda_program(builder_gemm_${sm} builder_gemm.cu ${sm})
  target_compile_definitions(builder_gemm_${sm} PRIVATE ARCH=Sm${sm})
  target_link_libraries(builder_gemm_${sm} PRIVATE cutlass)
endforeach()
