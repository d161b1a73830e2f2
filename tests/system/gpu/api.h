/* The CUDA calls that the GPU checks make beyond the library's own, in the form of
 * client/lib/cuda/api.h and checked against the Toolkit with it. */
#ifndef CKPTD_TESTS_SYSTEM_GPU_API_H
#define CKPTD_TESTS_SYSTEM_GPU_API_H

#include "client/lib/cuda/api.h"

typedef struct CUgraph_st *cuda_graph;
typedef unsigned long long cuda_word; /* a driver address, allocation handle or set of flags */
typedef void (*gpu_host_function)(void *);
struct CUmemAllocationProp_st;
struct CUmemAccessDesc_st;

/* The layouts of those two. */
typedef struct gpu_allocation {
    unsigned type;
    unsigned handle_types;
    unsigned location_type;
    int device;
    void *unused[2];
} gpu_allocation;

typedef struct gpu_access {
    unsigned location_type;
    int device;
    unsigned flags;
} gpu_access;

enum {
    GPU_CAPTURE_MODE_GLOBAL = 0,
    GPU_ATTACH_GLOBAL = 1,
    GPU_ALLOCATION_PINNED = 1,
    GPU_LOCATION_DEVICE = 1,
    GPU_ACCESS_READ_WRITE = 3
};

#define GPU_RUNTIME_CALLS(X)                                                   \
    X(cuda_status, cudaRuntimeGetVersion, int *)                               \
    X(cuda_status, cudaDriverGetVersion, int *)                                \
    X(cuda_status, cudaSetDevice, int)                                         \
    X(cuda_status, cudaMalloc, void **, size_t)                                \
    X(cuda_status, cudaMallocAsync, void **, size_t, cuda_stream)              \
    X(cuda_status, cudaMallocManaged, void **, size_t, unsigned)               \
    X(cuda_status, cudaFree, void *)                                           \
    X(cuda_status, cudaMallocHost, void **, size_t)                            \
    X(cuda_status, cudaFreeHost, void *)                                       \
    X(cuda_status, cudaMemsetAsync, void *, int, size_t, cuda_stream)          \
    X(cuda_status, cudaLaunchHostFunc, cuda_stream, gpu_host_function, void *) \
    X(cuda_status, cudaStreamBeginCapture, cuda_stream, unsigned)              \
    X(cuda_status, cudaStreamEndCapture, cuda_stream, cuda_graph *)            \
    X(cuda_status, cudaGraphDestroy, cuda_graph)

#define GPU_DRIVER_CALLS(X)                                                                        \
    X(cuda_status, cuDeviceGetName, char *, int, int)                                              \
    X(cuda_status, cuCtxGetCurrent, cuda_context *)                                                \
    X(cuda_status, cuMemGetAllocationGranularity, size_t *, const struct CUmemAllocationProp_st *, \
      unsigned)                                                                                    \
    X(cuda_status, cuMemAddressReserve, cuda_word *, size_t, size_t, cuda_word, cuda_word)         \
    X(cuda_status, cuMemCreate, cuda_word *, size_t, const struct CUmemAllocationProp_st *,        \
      cuda_word)                                                                                   \
    X(cuda_status, cuMemMap, cuda_word, size_t, size_t, cuda_word, cuda_word)                      \
    X(cuda_status, cuMemSetAccess, cuda_word, size_t, const struct CUmemAccessDesc_st *, size_t)

#endif
