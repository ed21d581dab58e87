# Defines eaves_<name>, the headers of a dependency, from the first source that has them:
# an installed copy that is new enough, conda-forge, or the upstream repository.
include(FetchContent)

function(eaves_header_dependency name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;VERSION_MACRO;VERSION;CONDA;REPOSITORY;TAG;SUBDIR" "")

  function(is_new_enough result folder)
    foreach(part MAJOR MINOR)
      string(REPLACE "@" ${part} macro ${arg_VERSION_MACRO})
      file(STRINGS "${folder}/${arg_HEADER}" line REGEX "^#define ${macro} ")
      string(REGEX MATCH "[0-9]+$" ${part} "${line}")
    endforeach()
    if(NOT "${MAJOR}.${MINOR}" VERSION_GREATER_EQUAL arg_VERSION)
      set(${result} FALSE PARENT_SCOPE)
    endif()
  endfunction()

  string(TOUPPER "EAVES_${name}_INCLUDE_DIR" found)
  find_path(${found} ${arg_HEADER} VALIDATOR is_new_enough)
  set(folder "${${found}}")

  find_program(EAVES_MICROMAMBA micromamba)
  if(NOT folder AND EAVES_MICROMAMBA)
    set(prefix "${PROJECT_BINARY_DIR}/_deps/${name}-conda")
    if(NOT EXISTS "${prefix}/include/${arg_HEADER}")
      message(STATUS "Fetching ${arg_CONDA} from conda-forge")
      execute_process(
        COMMAND ${EAVES_MICROMAMBA} create --yes --quiet --no-deps --prefix ${prefix} --override-channels
                --channel conda-forge ${arg_CONDA})
    endif()
    if(EXISTS "${prefix}/include/${arg_HEADER}")
      set(folder "${prefix}/include")
    endif()
  endif()

  if(NOT folder)
    # A SOURCE_SUBDIR that does not exist keeps the dependency's own build out of ours.
    FetchContent_Declare(${name} GIT_REPOSITORY ${arg_REPOSITORY} GIT_TAG ${arg_TAG} SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${name})
    set(folder "${${name}_SOURCE_DIR}/${arg_SUBDIR}")
  endif()

  add_library(eaves_${name} INTERFACE)
  target_include_directories(eaves_${name} SYSTEM INTERFACE "${folder}")
endfunction()

eaves_header_dependency(
  highway HEADER hwy/base.h VERSION_MACRO HWY_@ VERSION 1.4 CONDA libhwy=1.4.0
  REPOSITORY https://github.com/google/highway TAG 2607d3b5b0113992fe84d3848859eae13b3b52c1)
eaves_header_dependency(
  dlpack HEADER dlpack/dlpack.h VERSION_MACRO DLPACK_@_VERSION VERSION 1.3 CONDA dlpack=1.3
  REPOSITORY https://github.com/dmlc/dlpack TAG v1.3 SUBDIR include)
