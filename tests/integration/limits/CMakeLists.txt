ckptd_add_test(limits_tests
  SOURCES raw.c watch.c test_daemon_limits.c test_files.c test_neighbours.c test_save_limits.c
          test_monitors.c test_users.c
  LIBRARIES ckptd_test_support PkgConfig::uv)
string(COMPARE NOTEQUAL "${CKPTD_SANITIZE}" "" sanitized)
target_compile_definitions(limits_tests PRIVATE SANITIZED=${sanitized})
