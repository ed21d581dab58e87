# Installs the libraries and the package that find_package(eaves) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/eaves)
install(TARGETS eaves EXPORT eaves INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(EAVES_BLAS)
  install(TARGETS eaves_blas EXPORT eaves)
endif()
install(DIRECTORY include/eaves TYPE INCLUDE)
install(EXPORT eaves NAMESPACE eaves:: FILE eavesTargets.cmake DESTINATION ${package_dir})

get_target_property(library_type eaves TYPE)
configure_file(cmake/eavesConfig.cmake.in eavesConfig.cmake @ONLY)
write_basic_package_version_file(eavesConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/eavesConfig.cmake ${PROJECT_BINARY_DIR}/eavesConfigVersion.cmake
        DESTINATION ${package_dir})
