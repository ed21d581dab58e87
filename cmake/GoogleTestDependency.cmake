# Defines GTest::gtest and GTest::gtest_main, from an installed copy or else the upstream repository.
include(FetchContent)

find_package(GTest 1.12 QUIET)
if(NOT GTest_FOUND)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.17.0)
  FetchContent_MakeAvailable(googletest)
endif()
