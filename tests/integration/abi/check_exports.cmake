# The shared library must export the functions that ckptd.h declares, each with a version, and
# nothing else. client/lib/ckptd.map lists them.
file(READ ${HEADER} header)
string(REGEX MATCHALL "\nCKPTD_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE "^.*[ *]" "")
list(SORT declared)

execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE "[0-9a-f]+ A CKPTD_[^\n]+\n" "" symbols "${symbols}") # the version nodes
string(REGEX MATCHALL "[^ \n]+\n" exported "${symbols}")
list(TRANSFORM exported REPLACE "@@CKPTD_[0-9.]+\n" "")
list(SORT exported)

if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "declared: ${declared}\nexported: ${exported}")
endif()
