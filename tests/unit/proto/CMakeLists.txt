ckptd_sources(sources .)
ckptd_add_test(proto_unit_tests SOURCES ${sources} LIBRARIES ckptd_test_support)
