# ckptd_add_test(<name> SOURCES ... [LIBRARIES ...] [LABELS ...]) builds one Criterion program.
# The label "threads" also runs it under ThreadSanitizer, and "slow" leaves it out of `./run check`.
function(ckptd_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  add_executable(${name} ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} PkgConfig::criterion)
  # One limit for every suite: Criterion 2.4 loses, and leaks, a timer when a shorter one starts.
  target_compile_definitions(${name} PRIVATE TEST_LIMIT_S=300)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS "criterion;${arg_LABELS}" TIMEOUT 600)
endfunction()

# ckptd_wrap(<program> <source>...) sends the product's calls of a function to the wrapper that one
# of the sources defines for it, as WRAP(type, name, ...) or __wrap_name. The program fails to build
# if a wrapper would miss calls: see check_wraps.cmake.
function(ckptd_wrap program)
  set(names "")
  foreach(source ${ARGN})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(READ ${source} text)
    string(REGEX MATCHALL "(\nWRAP\\([^,]+,[ \n]+|__wrap_)[a-z0-9_]+" found "${text}")
    list(TRANSFORM found REPLACE "^.*([ \n]|__wrap_)" "")
    if(NOT found)
      message(FATAL_ERROR "${source} defines no wrapper")
    endif()
    list(APPEND names ${found})
  endforeach()
  list(REMOVE_DUPLICATES names)
  list(TRANSFORM names PREPEND LINKER:--wrap= OUTPUT_VARIABLE options)
  list(JOIN names "," names)
  set(map ${CMAKE_CURRENT_BINARY_DIR}/${program}.map)
  target_link_options(${program} PRIVATE ${options} LINKER:-Map=${map},--cref)
  add_custom_command(TARGET ${program} POST_BUILD VERBATIM
    COMMAND ${CMAKE_COMMAND} -DMAP=${map} -DWRAPPED=${names} -DROOT=${PROJECT_SOURCE_DIR}
            -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_wraps.cmake)
endfunction()

add_subdirectory(support/c)
add_subdirectory(support/cuda_sim)
add_subdirectory(unit)
add_subdirectory(integration)
add_subdirectory(crash)
add_subdirectory(fuzz)
add_subdirectory(golden)
add_subdirectory(system/gpu)
