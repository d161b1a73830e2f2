add_executable(gpu_checks harness.c main.c run_checks.c staging_checks.c)
set_target_properties(gpu_checks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
target_link_libraries(gpu_checks PRIVATE ckptd_static ckptd_cuda)

set(CKPTD_GPU_RUNTIMES "" CACHE STRING "More libcudart.so.N files for the GPU bundle")
set(runtimes ${CKPTD_GPU_RUNTIMES})
find_package(CUDAToolkit 12 QUIET)
if(TARGET CUDA::cudart)
  list(PREPEND runtimes ${CUDAToolkit_LIBRARY_DIR}/libcudart.so.${CUDAToolkit_VERSION_MAJOR})
endif()

set(bundle ${PROJECT_BINARY_DIR}/ckptd-gpu)
add_custom_command(OUTPUT ${bundle}/run
  COMMAND ${CMAKE_COMMAND} -DOUT=${bundle} "-DRUNTIMES=${runtimes}"
          "-DPROGRAMS=$<TARGET_FILE:gpu_checks>;$<TARGET_FILE:ckptd>"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/pack.cmake
  DEPENDS gpu_checks ckptd pack.cmake run.in
  COMMENT "Packing the GPU bundle"
  VERBATIM)
add_custom_target(gpu_bundle ALL DEPENDS ${bundle}/run)

add_test(NAME gpu_rehearsal
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/rehearse ${bundle} $<TARGET_FILE:ckptd_cuda_sim>
          $<TARGET_FILE_DIR:ckptd_cuda_sim_12>)

add_test(NAME gpu_hardware COMMAND ${bundle}/run --size 256M)
set_tests_properties(gpu_hardware PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(gpu_rehearsal gpu_hardware PROPERTIES LABELS slow TIMEOUT 600)
