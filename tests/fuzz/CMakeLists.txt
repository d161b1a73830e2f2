# Every build compiles the targets, so that warnings and clang-tidy cover them. The preset "fuzz"
# links them, and ./run runs them.
add_library(fuzz_harness OBJECT example.c harness.c)
add_library(fuzz_script OBJECT script.c)
set(targets chunk index lone_file manifest safetensors socket table)
if(NOT CKPTD_SANITIZE MATCHES "fuzzer")
  list(TRANSFORM targets REPLACE ".+" "fuzz_\\0.c" OUTPUT_VARIABLE sources)
  add_library(fuzz_targets OBJECT ${sources})
  return()
endif()

add_custom_target(fuzzers)
foreach(target ${targets})
  add_executable(fuzz_${target} fuzz_${target}.c)
  set_target_properties(fuzz_${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
  target_link_libraries(fuzz_${target} PRIVATE fuzz_harness ckptd_proto ckptd_reader ckptd_encoder)
  target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${target})
endforeach()
target_link_libraries(fuzz_socket PRIVATE fuzz_script ckptd_daemon)
ckptd_wrap(fuzz_index fuzz_index.c)
