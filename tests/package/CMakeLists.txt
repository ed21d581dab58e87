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

# The manual's examples are statements, which must compile and be accepted.
set(manual "#include <eaves/eaves.h>\n#include <vector>\nint main() {\n")
file(GLOB pages ../../docs/*.md)
foreach(page IN LISTS pages)
  file(READ ${page} rest)
  while(rest MATCHES "```cpp\n([^`]*)```(.*)")
    string(APPEND manual "{\n${CMAKE_MATCH_1}}\n")
    set(rest "${CMAKE_MATCH_2}")
  endwhile()
endforeach()
file(WRITE ${PROJECT_BINARY_DIR}/manual.cpp "${manual}}\n")

add_executable(manual ${PROJECT_BINARY_DIR}/manual.cpp)
target_link_libraries(manual PRIVATE eaves::eaves)

enable_testing()
add_test(NAME manual COMMAND manual)
add_test(NAME readme COMMAND user)
set_tests_properties(readme PROPERTIES PASS_REGULAR_EXPRESSION "^${printed}\n$")
