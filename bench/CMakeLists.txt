# It times the Lanczos run of the logdet example.
if(EAVES_EXAMPLES AND TARGET CUDA::cublas AND EAVES_CUDA)
  add_executable(bench_lanczos lanczos.cpp)
  target_link_libraries(bench_lanczos PRIVATE eaves_example_lanczos CUDA::cublas)
endif()

# It loads both libraries itself, as they export the same names.
if(EAVES_BLAS)
  add_executable(bench_cpu_blas cpu_blas.cpp)
  target_compile_definitions(bench_cpu_blas PRIVATE EAVES_BLAS_LIBRARY="$<TARGET_FILE:eaves_blas>")
  target_link_libraries(bench_cpu_blas PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(bench_cpu_blas eaves_blas)
endif()
