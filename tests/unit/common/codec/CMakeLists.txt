ckptd_add_test(test_codec_kernels SOURCES test_kernels.c kernel_check.c huffman_check.c nan_check.c
               LIBRARIES ckptd_codec PkgConfig::xxhash)
ckptd_add_test(test_codec_chunks SOURCES test_choice.c test_decoder.c test_entropy.c test_nan.c
               test_round_trip.c fixture.c LIBRARIES ckptd_encoder PkgConfig::zstd)

# The script builds its own program, which a sanitizer build would only repeat.
if(NOT CKPTD_SANITIZE)
  find_file(CKPTD_XXHASH_HEADER xxhash.h HINTS ${xxhash_INCLUDE_DIRS} REQUIRED)
  find_program(CKPTD_AARCH64_GCC aarch64-linux-gnu-gcc)
  find_program(CKPTD_AARCH64_QEMU qemu-aarch64)
  if(NOT CKPTD_AARCH64_GCC OR NOT CKPTD_AARCH64_QEMU)
    message(STATUS "test_codec_aarch64 will be skipped: "
                   "it needs aarch64-linux-gnu-gcc and qemu-aarch64")
  endif()
  add_test(NAME test_codec_aarch64 COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_aarch64.sh
                                           ${PROJECT_SOURCE_DIR} ${CKPTD_XXHASH_HEADER})
  set_tests_properties(test_codec_aarch64 PROPERTIES LABELS slow SKIP_RETURN_CODE 77 TIMEOUT 600)
endif()

# Built here too, so that the compiler's warnings and clang-tidy cover it.
add_library(kernel_check_main OBJECT kernel_check_main.c)
