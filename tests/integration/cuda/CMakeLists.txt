add_library(ckptd_cuda_trainer STATIC trainer.c)
target_link_libraries(ckptd_cuda_trainer PUBLIC ckptd_cuda_sim ckptd_test_support)
target_compile_definitions(ckptd_cuda_trainer PUBLIC
  SIM_PATH="$<TARGET_FILE:ckptd_cuda_sim>" SIM_12_PATH="$<TARGET_FILE:ckptd_cuda_sim_12>"
  SIM_13_PATH="$<TARGET_FILE:ckptd_cuda_sim_13>")
add_dependencies(ckptd_cuda_trainer ckptd_cuda_sim_12 ckptd_cuda_sim_13)

ckptd_add_test(cuda_test
  SOURCES test_runtime.c test_sim.c test_staging.c test_upload.c
  LIBRARIES ckptd_cuda ckptd_cuda_trainer
  LABELS threads)

ckptd_add_test(cuda_api_test
  SOURCES test_api.c test_axis_order.c test_overlap.c test_stock_files.c test_windows.c
  LIBRARIES ckptd_cuda_trainer
  LABELS threads)

ckptd_add_test(cuda_toolkit_test SOURCES test_toolkit.c LIBRARIES ckptd_cuda)
find_package(CUDAToolkit 12 QUIET)
if(TARGET CUDA::cudart)
  find_file(CKPTD_CUDA_DRIVER_STUB libcuda.so PATHS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH)
  target_include_directories(cuda_toolkit_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(cuda_toolkit_test PRIVATE
    TOOLKIT_CUDART="$<TARGET_FILE:CUDA::cudart>" TOOLKIT_DRIVER="${CKPTD_CUDA_DRIVER_STUB}")
else()
  message(STATUS "No CUDA Toolkit: cuda_toolkit_test will be skipped")
endif()
