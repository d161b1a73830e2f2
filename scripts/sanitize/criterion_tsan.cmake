# Adds criterion_tsan.c to every program that links Criterion. The tsan preset includes this file
# before Criterion is found, so the call waits for the end of the top-level CMakeLists.txt.
cmake_language(DEFER CALL target_sources PkgConfig::criterion INTERFACE
               ${PROJECT_SOURCE_DIR}/scripts/sanitize/criterion_tsan.c)
