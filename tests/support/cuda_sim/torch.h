/* The CUDA 13 calls that PyTorch needs beyond those of the library and the GPU checks. */
#ifndef CKPTD_TESTS_SUPPORT_CUDA_SIM_TORCH_H
#define CKPTD_TESTS_SUPPORT_CUDA_SIM_TORCH_H

#include "tests/system/gpu/api.h"

struct CUgraphNode_st;
struct cudaGraphEdgeData_st;
struct cudaDeviceProp;
struct cudaPointerAttributes;

/* The beginnings of the last two. */
typedef struct sim_properties {
    char name[256];
    char unused[32];
    size_t memory_bytes;
    char more_unused[64];
    int major;
    int minor;
} sim_properties;

typedef struct sim_pointer {
    unsigned type;
    int device;
} sim_pointer;

#define SIM_TORCH_CALLS(X)                                                                       \
    X(cuda_status, cudaGetDevice, int *)                                                         \
    X(cuda_status, cuDevicePrimaryCtxGetState, int, unsigned *, int *)                           \
    X(cuda_status, cudaGetDriverEntryPointByVersion, const char *, void **, unsigned, cuda_word, \
      unsigned *)                                                                                \
    X(cuda_status, cudaGetDeviceProperties, struct cudaDeviceProp *, int)                        \
    X(cuda_status, cudaDeviceGetStreamPriorityRange, int *, int *)                               \
    X(cuda_status, cudaStreamCreateWithPriority, cuda_stream *, unsigned, int)                   \
    X(cuda_status, cudaEventRecordWithFlags, cuda_event, cuda_stream, unsigned)                  \
    X(cuda_status, cudaStreamGetCaptureInfo, cuda_stream, unsigned *, cuda_word *, cuda_graph *, \
      struct CUgraphNode_st *const **, const struct cudaGraphEdgeData_st **, size_t *)           \
    X(cuda_status, cudaHostAlloc, void **, size_t, unsigned)                                     \
    X(cuda_status, cudaPointerGetAttributes, struct cudaPointerAttributes *, const void *)

#endif
