ckptd_sources(sources .)
ckptd_add_test(daemon_unit_tests SOURCES ${sources} LIBRARIES ckptd_daemon LABELS threads)
