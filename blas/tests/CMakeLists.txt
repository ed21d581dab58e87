add_executable(blas_test blas_test.cpp)
target_compile_options(blas_test PRIVATE -Wall -Wextra)
target_link_libraries(blas_test PRIVATE eaves::blas GTest::gtest_main)
add_test(NAME blas.rules COMMAND blas_test)

find_package(OpenMP REQUIRED COMPONENTS CXX)
add_executable(blas_fork_test fork_test.cpp)
target_compile_options(blas_fork_test PRIVATE -Wall -Wextra)
target_link_libraries(blas_fork_test PRIVATE eaves::blas OpenMP::OpenMP_CXX GTest::gtest_main)
add_test(NAME blas.fork COMMAND blas_fork_test)

add_test(NAME blas.exports COMMAND ${CMAKE_COMMAND} -DLIBRARY=$<TARGET_FILE:eaves_blas> -DNM=${CMAKE_NM}
                                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)

# Netlib's own testers, from Debian's libblas-test. They are the host's programs, and a sanitizer's runtime
# cannot be preloaded into them.
if(CMAKE_CROSSCOMPILING OR CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  return()
endif()
find_path(EAVES_BLAS_TESTERS xblat1s PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/blas)
foreach(tester xblat1s xblat1d xblat2s xblat2d xscblat1 xdcblat1 xscblat2 xdcblat2)
  add_test(NAME blas.${tester}
           COMMAND ${CMAKE_COMMAND} -DLIBRARY=$<TARGET_FILE:eaves_blas> -DFOLDER=${EAVES_BLAS_TESTERS}
                   -DTESTER=${tester} -P ${CMAKE_CURRENT_SOURCE_DIR}/run_tester.cmake)
  set_tests_properties(blas.${tester} PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped: libblas-test")
endforeach()
