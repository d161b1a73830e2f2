# ckptd_codec: hashing, copying and decoding. ckptd_encoder: encoding, for programs only.

file(GLOB portable_kernels CONFIGURE_DEPENDS simd/*_portable.c)
add_library(ckptd_codec STATIC ${portable_kernels} copy.c decoder.c dtype.c hash.c literals.c
                               huffman/huffman.c simd/kernels.c)
target_include_directories(ckptd_codec PRIVATE ${xxhash_INCLUDE_DIRS})
target_link_libraries(ckptd_codec PUBLIC ckptd_util PRIVATE PkgConfig::lz4 PkgConfig::zstd)

# Only these files are built for newer instructions, and kernels.c asks the CPU before using them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  file(GLOB avx2_kernels CONFIGURE_DEPENDS simd/*_avx2.c)
  file(GLOB avx512_kernels CONFIGURE_DEPENDS simd/*_avx512.c)
  target_sources(ckptd_codec PRIVATE ${avx2_kernels} ${avx512_kernels})
  target_compile_definitions(ckptd_codec PRIVATE CKPTD_X86_KERNELS)
  set_source_files_properties(${avx2_kernels} PROPERTIES COMPILE_OPTIONS "-mavx2;-mbmi2")
  set_source_files_properties(${avx512_kernels} PROPERTIES COMPILE_OPTIONS
                              "-mbmi2;-mavx512f;-mavx512bw;-mavx512vbmi;-mprefer-vector-width=512")
endif()

add_library(ckptd_encoder STATIC encoder.c entropy.c forecast.c)
target_link_libraries(ckptd_encoder PUBLIC ckptd_codec PRIVATE PkgConfig::lz4)

# The kernels rely on loops being unrolled and vectorised.
foreach(target ckptd_codec ckptd_encoder)
  target_compile_options(${target} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
endforeach()
