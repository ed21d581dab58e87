find_package(OpenMP REQUIRED COMPONENTS CXX)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(eaves_cpu OBJECT ${sources})
target_link_libraries(eaves_cpu PRIVATE eaves_internal eaves_highway OpenMP::OpenMP_CXX)
