add_library(ckptd_cuda_sim SHARED context.c memory.c queue.c stream.c torch.c)
target_link_libraries(ckptd_cuda_sim PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# In a folder of its own, where nothing finds it by accident.
add_library(ckptd_cuda_sim_12 SHARED alias.c)
target_link_libraries(ckptd_cuda_sim_12 PRIVATE ckptd_cuda_sim)
set_target_properties(ckptd_cuda_sim_12 PROPERTIES
  OUTPUT_NAME cudart SOVERSION 12 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/alias)
add_library(ckptd_cuda_sim_driver SHARED alias.c)
target_link_libraries(ckptd_cuda_sim_driver PRIVATE ckptd_cuda_sim)
set_target_properties(ckptd_cuda_sim_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver)
add_library(ckptd_cuda_sim_13 SHARED too_new.c)
target_link_libraries(ckptd_cuda_sim_13 PRIVATE ckptd_cuda_sim)
set_target_properties(ckptd_cuda_sim_13 PROPERTIES
  OUTPUT_NAME cudart SOVERSION 13 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/too_new)
set_target_properties(ckptd_cuda_sim ckptd_cuda_sim_12 ckptd_cuda_sim_13 ckptd_cuda_sim_driver
  PROPERTIES C_VISIBILITY_PRESET default)
