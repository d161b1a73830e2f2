/* What clang-tidy needs to parse a .cu file. It stands in for clang's own CUDA prelude, which works
 * only with Toolkits older than that clang. */
#pragma clang system_header

#include <stddef.h>

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))

#include <__clang_cuda_builtin_vars.h>
#include <cuda_runtime.h>

/* One of these stands behind <<<...>>>, depending on the Toolkit that clang assumes. */
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t = 0, void * = nullptr);
extern "C" cudaError_t cudaConfigureCall(dim3, dim3, size_t = 0, void * = nullptr);
