# What comes before any back end, and so is tested once, on host memory.
add_executable(eaves_core_tests overlap_test.cpp view_test.cpp)
target_compile_options(eaves_core_tests PRIVATE -Wall -Wextra -Og)
target_link_libraries(eaves_core_tests PRIVATE eaves::eaves eaves_dlpack GTest::gtest_main)
add_test(NAME core COMMAND eaves_core_tests --gtest_brief=1)
