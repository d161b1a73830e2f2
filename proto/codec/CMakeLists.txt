# ckptd_codec: hashing, copying and decoding. ckptd_encoder: encoding, for programs only.

set(portable_kernels copy.c hash.c huffman.c huffman_portable.c kernels.c
                     nan_portable.c planes_portable.c)
add_library(ckptd_codec STATIC ${portable_kernels} convert.c decoder.c literals.c strided.c)
target_include_directories(ckptd_codec PRIVATE ${xxhash_INCLUDE_DIRS})
target_link_libraries(ckptd_codec PUBLIC ckptd_base PRIVATE PkgConfig::lz4 PkgConfig::zstd)

# Only these files are built for newer instructions, and kernels.c asks the CPU before using them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_kernels copy_avx2.c hash_avx2.c huffman_avx2.c nan_avx2.c planes_avx2.c)
  set(avx512_kernels hash_avx512.c huffman_avx512.c nan_avx512.c planes_avx512.c)
  target_sources(ckptd_codec PRIVATE ${avx2_kernels} ${avx512_kernels})
  target_compile_definitions(ckptd_codec PRIVATE CKPTD_X86_KERNELS)
  set_source_files_properties(${avx2_kernels} PROPERTIES COMPILE_OPTIONS "-mavx2;-mbmi2")
  set_source_files_properties(${avx512_kernels} PROPERTIES COMPILE_OPTIONS
                              "-mbmi2;-mavx512f;-mavx512bw;-mavx512vbmi;-mprefer-vector-width=512")
endif()

add_library(ckptd_encoder STATIC encoder.c entropy.c sample.c)
target_link_libraries(ckptd_encoder PUBLIC ckptd_codec ckptd_base PRIVATE PkgConfig::lz4)

# The kernels rely on loops being unrolled and vectorised.
foreach(target ckptd_codec ckptd_encoder)
  target_compile_options(${target} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
endforeach()
