ckptd_sources(sources .)
ckptd_add_test(common_unit_tests SOURCES ${sources} LIBRARIES ckptd_test_support ckptd_encoder
               LABELS threads)

add_subdirectory(codec)
