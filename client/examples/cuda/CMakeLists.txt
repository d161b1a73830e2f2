# nvcc compiles one object. CMake's CUDA language stays off: enabling it slows every configure,
# and stops it where nvcc does not accept the host compiler.
find_package(CUDAToolkit 12 QUIET)
if(NOT TARGET CUDA::cudart OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "Skipping the CUDA example: the CUDA Toolkit is not installed")
  return()
endif()

set(source ${CMAKE_CURRENT_SOURCE_DIR}/train.cu)
set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++17 -I${PROJECT_SOURCE_DIR}/include)
if(NOT CKPTD_NVCC_WORKS)
  execute_process(COMMAND ${nvcc} -M -x cu /dev/null
                  RESULT_VARIABLE failed ERROR_VARIABLE reason OUTPUT_QUIET)
  if(failed)
    message(STATUS "Skipping the CUDA example: nvcc does not work here: ${reason}")
    return()
  endif()
  set(CKPTD_NVCC_WORKS ON CACHE INTERNAL "")
endif()

if(CKPTD_WERROR)
  list(APPEND nvcc -Werror all-warnings)
endif()
add_custom_command(OUTPUT train.o
  COMMAND ${nvcc} -O2 -Xcompiler -fPIC,-Wall,-Wextra -c ${source} -o train.o
  DEPENDS ${source} ${PROJECT_SOURCE_DIR}/include/ckptd.h
  COMMENT "Compiling the CUDA example"
  VERBATIM)
add_executable(train_cuda train.o)
set_target_properties(train_cuda PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(train_cuda PRIVATE ckptd_shared CUDA::cudart stdc++)
