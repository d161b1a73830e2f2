ckptd_sources(sources .)
ckptd_add_test(client_unit_tests SOURCES ${sources} LIBRARIES ckptd_static LABELS threads)
