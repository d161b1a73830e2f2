# ckptd_add_test(<name> SOURCES ... [LIBRARIES ...] [LABELS ...]) builds one Criterion program.
# The label "threads" also runs it under ThreadSanitizer.
function(ckptd_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  add_executable(${name} ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} PkgConfig::criterion)
  # One limit for every suite: Criterion 2.4 loses, and leaks, a timer when a shorter one starts.
  target_compile_definitions(${name} PRIVATE TEST_LIMIT_S=300)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}" TIMEOUT 600)
endfunction()

# ckptd_wrap(<target> <scope> <function>...) sends calls of each function to its __wrap_ twin.
function(ckptd_wrap target scope)
  list(TRANSFORM ARGN PREPEND LINKER:--wrap=)
  target_link_options(${target} ${scope} ${ARGN})
endfunction()

add_subdirectory(support/c)
add_subdirectory(support/cuda_sim)
add_subdirectory(unit)
add_subdirectory(integration)
add_subdirectory(crash)
add_subdirectory(fuzz)
add_subdirectory(golden)
add_subdirectory(system/gpu)
