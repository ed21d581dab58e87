# A project that uses eaves: installed, or with -DEAVES_SOURCE=<checkout> through FetchContent.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

if(EAVES_SOURCE)
  include(FetchContent)
  FetchContent_Declare(eaves SOURCE_DIR ${EAVES_SOURCE})
  FetchContent_MakeAvailable(eaves)
else()
  find_package(eaves 0.1 REQUIRED)
endif()

add_executable(user user.cpp)
target_link_libraries(user PRIVATE eaves::eaves)
