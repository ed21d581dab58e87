find_package(OpenMP REQUIRED COMPONENTS CXX)
file(GLOB common CONFIGURE_DEPENDS *.cpp)
file(GLOB kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} kernels/*.cpp)
add_library(eaves_cpu OBJECT ${common} ${kernels})
target_link_libraries(eaves_cpu PRIVATE eaves_internal eaves_highway OpenMP::OpenMP_CXX)

# The kernels are unrolled and fused by hand, so -O3 only costs build time, and contraction could round
# a loop's tail unlike its body.
target_compile_options(eaves_cpu PRIVATE $<$<CONFIG:Release>:-O2> -ffp-contract=off -fno-math-errno)

# Each kernel file is compiled again for every wider instruction set; kernels/target.h says how.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" EAVES_X86_64)
if(EAVES_X86_64)
  foreach(isa avx2 avx512)
    string(TOUPPER ${isa} ISA)
    foreach(kernel IN LISTS kernels)
      file(CONFIGURE OUTPUT ${isa}/${kernel} CONTENT "#define EAVES_FOR_@ISA@\n#include \"cpu/@kernel@\"\n" @ONLY)
      target_sources(eaves_cpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${isa}/${kernel})
    endforeach()
  endforeach()
endif()
