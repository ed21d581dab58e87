file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.cu)
list(FILTER kernels EXCLUDE REGEX "/src/cuda/runtime/")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

# This folder comes first, so that its cuda/device/intrinsics.cuh hides the real one.
add_library(eaves_emulator OBJECT fiber.cpp global_memory.cpp launch_log.cpp matrices.cpp runtime.cpp threads.cpp)
target_include_directories(eaves_emulator BEFORE PUBLIC .)
target_link_libraries(eaves_emulator PUBLIC eaves_internal)

# -Og compiles about as fast as -O0, and in two thirds of the time of -O1.
add_library(eaves_emulated_kernels OBJECT ${kernels})
target_link_libraries(eaves_emulated_kernels PRIVATE eaves_emulator)
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/cuda/matmul_softmax/matmul_softmax.cu
                            PROPERTIES COMPILE_DEFINITIONS EAVES_SM_90A)
set(kernel_options -Og -g1 -fno-strict-aliasing -Wno-unknown-pragmas -Wno-uninitialized)
target_compile_options(eaves_emulated_kernels PRIVATE ${kernel_options})
set_source_files_properties(map_engine_test.cpp PROPERTIES COMPILE_OPTIONS "${kernel_options};${sanitize}")

add_executable(eaves_emulated_tests early_access_test.cpp emulator_test.cpp fp8_bits_test.cpp map_engine_test.cpp
                                    targets.cpp $<TARGET_OBJECTS:eaves_ops> $<TARGET_OBJECTS:eaves_cpu>)
target_link_libraries(eaves_emulated_tests PRIVATE eaves_test_bodies eaves_emulated_kernels eaves_emulator
                                                   eaves_plans OpenMP::OpenMP_CXX)
set_target_properties(eaves_emulated_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

if(EAVES_SANITIZE)
  target_compile_options(eaves_emulated_kernels PRIVATE ${sanitize})
  set_source_files_properties(early_access_test.cpp PROPERTIES COMPILE_OPTIONS "-Og;${sanitize}")
  target_compile_definitions(eaves_emulator PRIVATE EAVES_SANITIZE)
endif()

# Two headers that give one name to different things would link without a word, so one unit includes them all.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/src/cuda/*.h
     ${PROJECT_SOURCE_DIR}/src/cuda/*.cuh)
list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"")
list(JOIN headers "\n" includes)
file(CONFIGURE OUTPUT every_header.cpp CONTENT "@includes@\n" @ONLY)
target_sources(eaves_emulated_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/every_header.cpp)

foreach(device tiny tiny_no_clusters h100)
  eaves_add_run(emulated_${device} eaves_emulated_tests ${device}
                EAVES_LAUNCH_LOG=${CMAKE_CURRENT_BINARY_DIR}/${device}.launches)
endforeach()
