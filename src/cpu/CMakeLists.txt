find_package(OpenMP REQUIRED COMPONENTS CXX)
file(GLOB common CONFIGURE_DEPENDS *.cpp)
add_library(eaves_cpu OBJECT ${common})
target_link_libraries(eaves_cpu PRIVATE eaves_internal eaves_highway OpenMP::OpenMP_CXX)

# The kernels are unrolled and fused by hand, so -O3 only costs build time, and contraction could round
# a loop's tail unlike its body.
target_compile_options(eaves_cpu PRIVATE $<$<CONFIG:Release>:-O2> -ffp-contract=off -fno-math-errno)
# Otherwise an edit to one kernel moves the loops of others, which changed rms_norm's speed by 5% on an AMD EPYC.
target_compile_options(eaves_cpu PRIVATE -falign-loops=64)
# libeaves_blas has the linker drop the kernels that it does not use.
target_compile_options(eaves_cpu PRIVATE -ffunction-sections -fdata-sections)

# The kernels are compiled once per instruction set (see simd/target.h), and several folders to a unit, because
# parsing Highway takes longer than most files.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" EAVES_X86_64)
set(instruction_sets BASELINE)
if(EAVES_X86_64)
  list(APPEND instruction_sets AVX2 AVX512)
endif()
function(eaves_add_kernels name)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
  list(TRANSFORM kernels REPLACE ".+" "#include \"cpu/\\0\"  // NOLINT(bugprone-suspicious-include)")
  list(JOIN kernels "\n" includes)
  foreach(isa IN LISTS instruction_sets)
    string(TOLOWER ${name}_${isa}.cpp unit)
    file(CONFIGURE OUTPUT ${unit} CONTENT "#define EAVES_FOR_@isa@\n@includes@\n" @ONLY)
    target_sources(eaves_cpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${unit})
  endforeach()
endfunction()
eaves_add_kernels(select select)
eaves_add_kernels(kernels attention engine matmul_softmax matvec move rope softmax)
eaves_add_kernels(layers elementwise loss norm)
eaves_add_kernels(linear linear)
