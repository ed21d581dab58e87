# It times the Lanczos run of the logdet example.
if(EAVES_EXAMPLES AND TARGET CUDA::cublas AND EAVES_CUDA)
  add_executable(bench_lanczos lanczos.cpp)
  target_link_libraries(bench_lanczos PRIVATE eaves_example_lanczos CUDA::cublas)
endif()
