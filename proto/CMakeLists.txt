add_library(ckptd_base STATIC base/dtype.c base/error.c base/text.c)
target_link_libraries(ckptd_base PUBLIC Threads::Threads PkgConfig::cjson m)

add_subdirectory(codec)
