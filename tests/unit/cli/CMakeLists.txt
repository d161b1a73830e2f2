ckptd_sources(sources .)
ckptd_add_test(cli_unit_tests SOURCES ${sources} LIBRARIES ckptd_cli)
