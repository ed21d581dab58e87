# It times the Lanczos run of the logdet example.
if(EAVES_CUDA AND EAVES_EXAMPLES)
  add_executable(bench_lanczos lanczos.cpp)
  target_link_libraries(bench_lanczos PRIVATE eaves_example_lanczos CUDA::cublas)
endif()
