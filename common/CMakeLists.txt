ckptd_library(ckptd_util util Threads::Threads PkgConfig::cjson m)
ckptd_library(ckptd_fs fs ckptd_util)
add_subdirectory(codec)
ckptd_library(ckptd_tensor tensor ckptd_codec)
target_compile_options(ckptd_tensor PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>) # vectorised loops
ckptd_library(ckptd_format format ckptd_tensor ckptd_fs)
ckptd_library(ckptd_repo repo ckptd_format)
ckptd_library(ckptd_interop interop ckptd_format)
