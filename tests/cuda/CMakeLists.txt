add_library(ckptd_cuda_sim SHARED sim/context.c sim/memory.c sim/queue.c sim/stream.c
  sim/torch.c)
target_link_libraries(ckptd_cuda_sim PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# In a folder of its own, where nothing finds it by accident.
add_library(ckptd_cuda_sim_12 SHARED sim/alias.c)
target_link_libraries(ckptd_cuda_sim_12 PRIVATE ckptd_cuda_sim)
set_target_properties(ckptd_cuda_sim_12 PROPERTIES
  OUTPUT_NAME cudart SOVERSION 12 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/alias)
add_library(ckptd_cuda_sim_driver SHARED sim/alias.c)
target_link_libraries(ckptd_cuda_sim_driver PRIVATE ckptd_cuda_sim)
set_target_properties(ckptd_cuda_sim_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver)
add_library(ckptd_cuda_sim_13 SHARED sim/too_new.c)
target_link_libraries(ckptd_cuda_sim_13 PRIVATE ckptd_cuda_sim)
set_target_properties(ckptd_cuda_sim_13 PROPERTIES
  OUTPUT_NAME cudart SOVERSION 13 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/too_new)
set_target_properties(ckptd_cuda_sim ckptd_cuda_sim_12 ckptd_cuda_sim_13 ckptd_cuda_sim_driver
  PROPERTIES C_VISIBILITY_PRESET default)

add_library(ckptd_cuda_trainer STATIC trainer.c)
target_link_libraries(ckptd_cuda_trainer PUBLIC ckptd_cuda_sim ckptd_test_support)
target_compile_definitions(ckptd_cuda_trainer PUBLIC
  SIM_PATH="$<TARGET_FILE:ckptd_cuda_sim>" SIM_12_PATH="$<TARGET_FILE:ckptd_cuda_sim_12>"
  SIM_13_PATH="$<TARGET_FILE:ckptd_cuda_sim_13>")
add_dependencies(ckptd_cuda_trainer ckptd_cuda_sim_12 ckptd_cuda_sim_13)

ckptd_add_test(cuda_test
  SOURCES runtime_test.c sim_test.c staging_test.c upload_test.c
  LIBRARIES ckptd_cuda ckptd_cuda_trainer
  LABELS threads)

ckptd_add_test(cuda_api_test
  SOURCES api_test.c axis_order_test.c overlap_test.c windows_test.c
  LIBRARIES ckptd_cuda_trainer
  LABELS threads)

ckptd_add_test(cuda_toolkit_test SOURCES toolkit_test.c LIBRARIES ckptd_cuda)
find_package(CUDAToolkit 12 QUIET)
if(TARGET CUDA::cudart)
  find_file(CKPTD_CUDA_DRIVER_STUB libcuda.so PATHS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH)
  target_include_directories(cuda_toolkit_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(cuda_toolkit_test PRIVATE
    TOOLKIT_CUDART="$<TARGET_FILE:CUDA::cudart>" TOOLKIT_DRIVER="${CKPTD_CUDA_DRIVER_STUB}")
else()
  message(STATUS "No CUDA Toolkit: cuda_toolkit_test will be skipped")
endif()
