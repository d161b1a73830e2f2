ckptd_library(ckptd_proto . ckptd_format)
