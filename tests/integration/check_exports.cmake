# The shared library must export the functions that ckptd.h declares, and nothing else.
file(READ ${HEADER} header)
string(REGEX MATCHALL "\nCKPTD_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE "^.*[ *]" "")
list(SORT declared)

execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+\n" exported "${symbols}")
list(TRANSFORM exported STRIP)
list(SORT exported)

if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "declared: ${declared}\nexported: ${exported}")
endif()
