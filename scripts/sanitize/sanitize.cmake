# What the tests need under the sanitizers. The presets include this at the top-level project().

# Beside the shared libasan, gcc's shared libubsan ignores log_path, and a daemon's reports are lost.
if(CKPTD_SANITIZE MATCHES "undefined" AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
  string(APPEND CMAKE_EXE_LINKER_FLAGS " -static-libubsan")
endif()

# Criterion is not found yet, so this waits for the end of the top-level CMakeLists.txt.
if(CKPTD_SANITIZE MATCHES "thread" AND CKPTD_TESTS)
  cmake_language(DEFER CALL target_sources PkgConfig::criterion INTERFACE
                 ${PROJECT_SOURCE_DIR}/scripts/sanitize/criterion_tsan.c)
endif()
