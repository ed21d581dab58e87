find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(eaves_python NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_link_libraries(eaves_python PRIVATE eaves eaves_dlpack)
set_source_files_properties(src/module.cpp PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/src)
target_compile_options(eaves_python PRIVATE -Wall -Wextra)
target_compile_definitions(eaves_python PRIVATE EAVES_VERSION="${PROJECT_VERSION}")
if(LINUX)
  # Our static CUDA runtime must not answer for a framework's, nor the reverse.
  target_link_options(eaves_python PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS eaves_python LIBRARY DESTINATION eaves COMPONENT python EXCLUDE_FROM_ALL)

# The build tree holds the whole package: PYTHONPATH=<build>/python imports it.
set(package ${CMAKE_CURRENT_BINARY_DIR}/eaves)
set_target_properties(eaves_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/eaves eaves/*.py)
foreach(module IN LISTS modules)
  add_custom_command(
    OUTPUT ${package}/${module}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/eaves/${module} ${package}/${module}
    DEPENDS eaves/${module})
endforeach()
list(TRANSFORM modules PREPEND ${package}/)
add_custom_target(eaves_python_sources DEPENDS ${modules})
add_dependencies(eaves_python eaves_python_sources)
