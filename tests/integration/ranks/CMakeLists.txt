add_executable(ckptd_odd_disk odd_disk.c ${PROJECT_SOURCE_DIR}/daemon/main.c)
target_link_libraries(ckptd_odd_disk PRIVATE ckptd_daemon)
ckptd_wrap(ckptd_odd_disk odd_disk.c)

add_library(ranks_parts STATIC parts.c)
target_link_libraries(ranks_parts PUBLIC ckptd_test_support)

add_executable(ranks_launcher launcher.c)
target_link_libraries(ranks_launcher PRIVATE ranks_parts)

ckptd_add_test(ranks_tests
  SOURCES team.c test_absence.c test_commit.c test_region.c test_reshard.c test_restart.c
          test_shards.c test_sharing.c
  LIBRARIES ranks_parts ckptd_cuda_trainer
  LABELS threads)
target_compile_definitions(ranks_tests PRIVATE
  ODD_DISK_PATH="$<TARGET_FILE:ckptd_odd_disk>"
  LAUNCHER_PATH="$<TARGET_FILE:ranks_launcher>"
  CKPTCTL_PATH="$<TARGET_FILE:ckptctl>")
add_dependencies(ranks_tests ckptd_odd_disk ranks_launcher ckptctl)

set_target_properties(ckptd_odd_disk ranks_launcher PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
