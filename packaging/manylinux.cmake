# What wheel.sh adds to the build, so that the module needs no more of the system than manylinux promises.

add_link_options(-static-libstdc++)

# libgomp keeps its name, which auditwheel would change. PyTorch's has the same, so a process loads only the
# first of the two, and both libraries share its threads.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.so OUTPUT_VARIABLE libgomp
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(REAL_PATH ${libgomp} libgomp)
install(FILES ${libgomp} DESTINATION eaves.libs RENAME libgomp.so.1 COMPONENT python)

# The compiler adds its own folder to the module's search path, so the whole path is replaced once it is installed.
cmake_language(DEFER CALL install CODE [[
  execute_process(COMMAND patchelf --set-rpath $ORIGIN/../eaves.libs
                          ${CMAKE_INSTALL_PREFIX}/eaves/$<TARGET_FILE_NAME:eaves_python> COMMAND_ERROR_IS_FATAL ANY)
]] COMPONENT python)

cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH tools)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/NOTICE ${tools}/../share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION
        DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
install(DIRECTORY ${EAVES_LICENSES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
