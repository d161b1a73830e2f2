/* The part of CUDA's ABI that the library uses, spelled out so that it builds without the Toolkit.
 * It is the same in CUDA 12 and 13, and no struct crosses it. tests/integration/cuda/test_toolkit.c
 * checks it against the Toolkit's headers. */
#ifndef CKPTD_LIB_CUDA_API_H
#define CKPTD_LIB_CUDA_API_H

#include <stddef.h>

/* A cudaError_t or a CUresult. The two agree on the numbers below. */
typedef unsigned cuda_status;
typedef struct CUstream_st *cuda_stream;
typedef struct CUevent_st *cuda_event;
typedef struct CUctx_st *cuda_context;

enum {
    CUDA_OK = 0,
    CUDA_NOT_INITIALIZED = 3, /* also what a forked child gets */
    CUDA_UNLOADING = 4,
    CUDA_STUB_DRIVER = 34,
    CUDA_OLD_DRIVER = 35, /* or none at all */
    CUDA_NO_DEVICE = 100,
    CUDA_BAD_HANDLE = 400,
    CUDA_NOT_READY = 600,
    CUDA_ILLEGAL_ADDRESS = 700,
    CUDA_LAUNCH_TIMEOUT = 702,
    CUDA_ASSERT = 710,
    CUDA_HARDWARE_STACK = 714, /* the first of a run of sticky errors */
    CUDA_LAUNCH_FAILURE = 719, /* and the last */
    CUDA_CAPTURE_IMPLICIT = 906
};

enum {
    CUDA_REGISTER_PORTABLE = 1,
    CUDA_STREAM_NON_BLOCKING = 1,
    CUDA_EVENT_BLOCKING_SYNC = 1,
    CUDA_EVENT_NO_TIMING = 2,
    CUDA_COPY_TO_DEVICE = 1,
    CUDA_COPY_TO_HOST = 2,
    CUDA_CAPTURE_NONE = 0,
    CUDA_CAPTURE_MODE_RELAXED = 2,
    CUDA_POINTER_MEMORY_TYPE = 2,
    CUDA_POINTER_IS_MANAGED = 8,
    CUDA_POINTER_DEVICE = 9,
    CUDA_MEMORY_DEVICE = 2
};

/* X(result, symbol, parameters...) */
#define CUDA_RUNTIME_CALLS(X)                                              \
    X(cuda_status, cudaGetDeviceCount, int *)                              \
    X(cuda_status, cudaGetLastError, void)                                 \
    X(const char *, cudaGetErrorString, cuda_status)                       \
    X(cuda_status, cudaThreadExchangeStreamCaptureMode, unsigned *)        \
    X(cuda_status, cudaHostRegister, void *, size_t, unsigned)             \
    X(cuda_status, cudaHostUnregister, void *)                             \
    X(cuda_status, cudaStreamCreateWithFlags, cuda_stream *, unsigned)     \
    X(cuda_status, cudaStreamDestroy, cuda_stream)                         \
    X(cuda_status, cudaStreamIsCapturing, cuda_stream, unsigned *)         \
    X(cuda_status, cudaStreamSynchronize, cuda_stream)                     \
    X(cuda_status, cudaStreamWaitEvent, cuda_stream, cuda_event, unsigned) \
    X(cuda_status, cudaEventCreateWithFlags, cuda_event *, unsigned)       \
    X(cuda_status, cudaEventDestroy, cuda_event)                           \
    X(cuda_status, cudaEventQuery, cuda_event)                             \
    X(cuda_status, cudaEventRecord, cuda_event, cuda_stream)               \
    X(cuda_status, cudaEventSynchronize, cuda_event)                       \
    X(cuda_status, cudaMemcpyAsync, void *, const void *, size_t, unsigned, cuda_stream)

/* The runtime alone cannot leave a thread as it found it: on a thread with no context,
 * cudaGetDevice answers 0, and setting that back would create a context on device 0. And its
 * pointer query fills a struct that differs between 12 and 13. */
#define CUDA_DRIVER_CALLS(X)                                      \
    X(cuda_status, cuDeviceGet, int *, int)                       \
    X(cuda_status, cuDevicePrimaryCtxRetain, cuda_context *, int) \
    X(cuda_status, cuCtxPushCurrent_v2, cuda_context)             \
    X(cuda_status, cuCtxPopCurrent_v2, cuda_context *)            \
    X(cuda_status, cuPointerGetAttributes, unsigned, unsigned *, void **, unsigned long long)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member */
#define CUDA_CALL_MEMBER(result, symbol, ...) result (*symbol)(__VA_ARGS__);

typedef struct cuda_api {
    CUDA_RUNTIME_CALLS(CUDA_CALL_MEMBER)
    CUDA_DRIVER_CALLS(CUDA_CALL_MEMBER)
    int device_count;
    char name[256]; /* of the runtime, for messages */
    void *runtime;  /* the dlopen handles, which are never closed */
    void *driver;
} cuda_api;

#endif
