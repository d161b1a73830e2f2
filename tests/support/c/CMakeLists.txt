add_executable(ckptd_failpoints failpoint_hooks.c ${PROJECT_SOURCE_DIR}/daemon/main.c)
target_link_libraries(ckptd_failpoints PRIVATE ckptd_daemon)
ckptd_wrap(ckptd_failpoints failpoint_hooks.c)
set_target_properties(ckptd_failpoints PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)

add_library(ckptd_test_support STATIC
  child.c fixture.c job.c order.c peer.c failpoints.c state.c stock.c tamper.c)
target_link_libraries(ckptd_test_support PUBLIC ckptd_static PkgConfig::criterion)
target_compile_definitions(ckptd_test_support PUBLIC
  CKPTD_DAEMON_PATH="$<TARGET_FILE:ckptd>" FAILPOINT_DAEMON_PATH="$<TARGET_FILE:ckptd_failpoints>")
add_dependencies(ckptd_test_support ckptd ckptd_failpoints)
