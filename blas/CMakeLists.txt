add_library(eaves_blas SHARED entry_points.cpp $<TARGET_OBJECTS:eaves_cpu>)
add_library(eaves::blas ALIAS eaves_blas)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(eaves_blas PROPERTIES
  EXPORT_NAME blas
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${exports})
target_link_libraries(eaves_blas PRIVATE eaves_internal OpenMP::OpenMP_CXX)

# The linker drops the kernels of every other operation.
target_link_options(eaves_blas PRIVATE LINKER:--gc-sections LINKER:--version-script=${exports})

if(EAVES_TESTS)
  add_subdirectory(tests)
endif()
