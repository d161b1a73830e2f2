add_executable(test_trainer trainer.c)
target_link_libraries(test_trainer PRIVATE ckptd_test_support)

add_executable(ckptd_no_direct no_direct.c ${PROJECT_SOURCE_DIR}/daemon/main.c)
target_link_libraries(ckptd_no_direct PRIVATE ckptd_daemon)
ckptd_wrap(ckptd_no_direct no_direct.c)

ckptd_sources(sources daemon repo save_restore)
ckptd_add_test(integration_tests
  SOURCES ${sources} suite.c
  LIBRARIES ckptd_test_support
  LABELS threads)
target_compile_definitions(integration_tests PRIVATE
  TRAINER_PATH="$<TARGET_FILE:test_trainer>"
  NO_DIRECT_DAEMON_PATH="$<TARGET_FILE:ckptd_no_direct>")
add_dependencies(integration_tests test_trainer ckptd_no_direct)

enable_language(CXX)
configure_file(abi/header_user.c header_user.cpp COPYONLY)
add_executable(header_as_c abi/header_user.c)
add_executable(header_as_cxx ${CMAKE_CURRENT_BINARY_DIR}/header_user.cpp)
set_target_properties(header_as_c header_as_cxx PROPERTIES
  C_STANDARD 99 C_EXTENSIONS OFF CXX_STANDARD 11 CXX_EXTENSIONS OFF)
foreach(user header_as_c header_as_cxx)
  target_compile_options(${user} PRIVATE -Wall -Wextra -Wpedantic -Werror)
  target_link_libraries(${user} PRIVATE ckptd_shared)
  add_test(NAME ${user} COMMAND ${user})
endforeach()

add_test(NAME exports COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
  -DLIBRARY=$<TARGET_FILE:ckptd_shared> -DHEADER=${PROJECT_SOURCE_DIR}/include/ckptd.h
  -P ${CMAKE_CURRENT_SOURCE_DIR}/abi/check_exports.cmake)

set_target_properties(test_trainer ckptd_no_direct header_as_c header_as_cxx PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)

add_subdirectory(cuda)
add_subdirectory(limits)
add_subdirectory(ranks)
