# LIBRARY must export the six routines in two precisions under two names, and nothing else.
foreach(routine axpy copy dot gemv nrm2 scal)
  list(APPEND expected s${routine}_ d${routine}_ cblas_s${routine} cblas_d${routine})
endforeach()
execute_process(COMMAND ${NM} --dynamic --defined-only --portability ${LIBRARY} OUTPUT_VARIABLE table
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE " [^\n]*\n" ";" exported "${table}")
list(FILTER exported INCLUDE REGEX ".")
list(SORT exported)
list(SORT expected)
if(NOT exported STREQUAL expected)
  message(FATAL_ERROR "Expected the symbols ${expected}, got ${exported}")
endif()
