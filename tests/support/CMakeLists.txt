add_library(ckptd_test_support STATIC child.c fixture.c job.c peer.c state.c tamper.c)
target_link_libraries(ckptd_test_support PUBLIC ckptd_static PkgConfig::criterion)
target_compile_definitions(ckptd_test_support PUBLIC CKPTD_DAEMON_PATH="$<TARGET_FILE:ckptd>")
add_dependencies(ckptd_test_support ckptd)
