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

# The program is the README's example, whose last comment says what it prints.
file(READ ../../README.md readme)
string(REGEX MATCH "```cpp\n([^`]*// ([^`\n]*)[^`]*)```" example "${readme}")
set(printed "${CMAKE_MATCH_2}")
file(WRITE ${PROJECT_BINARY_DIR}/user.cpp "${CMAKE_MATCH_1}")

add_executable(user ${PROJECT_BINARY_DIR}/user.cpp)
target_link_libraries(user PRIVATE eaves::eaves)

enable_testing()
add_test(NAME readme COMMAND user)
set_tests_properties(readme PROPERTIES PASS_REGULAR_EXPRESSION "^${printed}\n$")
