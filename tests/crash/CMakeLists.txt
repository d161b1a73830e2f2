# The crash tests of docs/internals/durability.md. Faults get in through the linker, so the released
# programs have no switch for them.

add_library(faults_layer OBJECT control.c inject.c wrap_storage.c wrapper.c)
target_link_libraries(faults_layer PUBLIC ckptd_fs)
# So that wrapper.c hears of each wrapper that runs.
set_source_files_properties(inject.c wrap_client.c wrap_daemon.c wrap_storage.c PROPERTIES
  COMPILE_OPTIONS -finstrument-functions)

foreach(daemon faults_daemon faults_small_daemon)
  add_executable(${daemon} wrap_daemon.c ${PROJECT_SOURCE_DIR}/daemon/main.c)
  target_link_libraries(${daemon} PRIVATE faults_layer ckptd_daemon)
  ckptd_wrap(${daemon} inject.c wrap_storage.c wrap_daemon.c)
endforeach()

# A state of 3 KiB then takes three batches and two packs, of which one can be linked.
target_sources(faults_small_daemon PRIVATE ${PROJECT_SOURCE_DIR}/daemon/pipeline/batch.c
  ${PROJECT_SOURCE_DIR}/daemon/pipeline/dedup.c ${PROJECT_SOURCE_DIR}/daemon/pipeline/part_writer.c)
target_compile_definitions(faults_small_daemon PRIVATE
  BATCH_MAX_CHUNKS=2 PACK_RAW_BYTES=1024 DEDUP_MIN_BYTES=512)

add_executable(faults
  checker.c history.c job.c lone_checker.c main.c model.c sandbox.c state.c stock_files.c syncs.c
  test_calls.c test_damage.c test_disks.c test_power.c test_soak.c workload.c wrap_client.c)
target_link_libraries(faults PRIVATE faults_layer ckptd_static)
ckptd_wrap(faults inject.c wrap_storage.c wrap_client.c)
target_compile_definitions(faults PRIVATE
  FULL_SIZE_DAEMON_PATH="$<TARGET_FILE:faults_daemon>"
  SMALL_DAEMON_PATH="$<TARGET_FILE:faults_small_daemon>")
add_dependencies(faults faults_daemon faults_small_daemon)
set_target_properties(faults faults_daemon faults_small_daemon PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)

if(CKPTD_SANITIZE)
  set(effort --thin=11 --rounds=10)
else()
  set(effort --rounds=40)
endif()
foreach(test failing_calls failing_memory kills power_loss lost_syncs damage without_syncs
             without_checksums full_disk hung_folder soak names ranks power_loss_of_ranks
             lone_files captures power_loss_of_lone_files power_loss_of_captures)
  add_test(NAME faults_${test} COMMAND faults ${test} ${effort})
  set_tests_properties(faults_${test} PROPERTIES LABELS faults TIMEOUT 600)
endforeach()

add_subdirectory(guards)
