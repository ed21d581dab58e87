if(NOT EAVES_CUDA)
  add_library(eaves_cuda OBJECT runtime/absent.cpp)
  target_link_libraries(eaves_cuda PRIVATE eaves_internal)
  return()
endif()

find_package(CUDAToolkit REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu *.cpp)
list(FILTER sources EXCLUDE REGEX "/absent\\.cpp$")
add_library(eaves_cuda OBJECT ${sources})
target_link_libraries(eaves_cuda PRIVATE eaves_internal CUDA::cudart_static)
set_target_properties(eaves_cuda PROPERTIES CUDA_STANDARD 20)
target_compile_options(eaves_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
# An elementwise operation is compiled into several kernels, which must round alike.
file(GLOB elementwise CONFIGURE_DEPENDS elementwise/*.cu)
set_source_files_properties(${elementwise} PROPERTIES COMPILE_OPTIONS --fmad=false)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
set_source_files_properties(runtime/runtime.cu PROPERTIES COMPILE_DEFINITIONS "EAVES_ARCHITECTURES=\"${architectures}\"")

# A row must have the same bits whichever kernel computes it, so here only an explicit fma is fused.
file(GLOB unfused CONFIGURE_DEPENDS linear/*.cu loss/*.cu norm/*.cu softmax/*.cu)
set_source_files_properties(${unfused} PROPERTIES COMPILE_OPTIONS --fmad=false)
