# The bodies are compiled once, and linked against the library and against the emulator.
file(GLOB bodies CONFIGURE_DEPENDS ops/*.cpp)
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(eaves_test_bodies OBJECT ${bodies} ${support})
target_include_directories(eaves_test_bodies PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(eaves_test_bodies PUBLIC GTest::gtest)
target_compile_options(eaves_test_bodies PRIVATE -Wall -Wextra -O2)
set_source_files_properties(${bodies} PROPERTIES COMPILE_OPTIONS -Og)

function(eaves_add_run name program target)
  add_test(NAME ${name} COMMAND ${program} ${target} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT "OMP_WAIT_POLICY=passive;${ARGN}")
endfunction()

file(GLOB native CONFIGURE_DEPENDS native/*.cpp)
list(FILTER native EXCLUDE REGEX "/device_test.cpp$")
add_executable(eaves_tests ${native})
target_link_libraries(eaves_tests PRIVATE eaves_test_bodies eaves::eaves OpenMP::OpenMP_CXX)
if(EAVES_CUDA)
  target_sources(eaves_tests PRIVATE native/device_test.cpp)
  target_compile_definitions(eaves_tests PRIVATE EAVES_CUDA)
  target_link_libraries(eaves_tests PRIVATE CUDA::cudart_static)
endif()
eaves_add_run(gpu eaves_tests gpu)
eaves_add_run(gpu_graph eaves_tests gpu_graph)

option(EAVES_SANITIZE "Run the plans and the emulated kernels under ASan and UBSan" ON)
if(EAVES_SANITIZE)
  # Not pointer-overflow: kernels form addresses outside their arrays that they never use.
  set(sanitize -fsanitize=address,alignment,bounds,shift,signed-integer-overflow,integer-divide-by-zero
               -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope)
endif()

add_subdirectory(core)
add_subdirectory(plan)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  foreach(isa sse2 avx2 avx512)
    eaves_add_run(cpu_${isa} eaves_tests cpu EAVES_ISA=${isa})
  endforeach()
  add_subdirectory(emulator)
else()
  eaves_add_run(cpu eaves_tests cpu)
endif()
