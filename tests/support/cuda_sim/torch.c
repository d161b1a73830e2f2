/* The further calls that PyTorch makes. With the simulator in LD_PRELOAD, torch's own code for
 * devices, streams, memory and generators runs against it. Its kernels cannot. */
#include <dlfcn.h>
#include <stdio.h>

#include "tests/support/cuda_sim/state.h"

static cuda_status get_device(int *device)
{
    *device = sim_peek_device();
    return CUDA_OK;
}

cuda_status cudaGetDevice(int *device)
{
    SIM_CALL(SIM_ANYWHERE, get_device(device));
}

cuda_status cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    *flags = 0;
    *active = (int)(cuda_sim_count(CUDA_SIM_CONTEXTS) >> device & 1);
    return CUDA_OK;
}

cuda_status cudaGetDriverEntryPointByVersion(const char *symbol, void **function, unsigned version,
                                             cuda_word flags, unsigned *result)
{
    (void)version;
    (void)flags;
    *function = dlsym(RTLD_DEFAULT, symbol);
    if (result != NULL) {
        *result = *function == NULL;
    }
    return CUDA_OK;
}

cuda_status cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    sim_properties *known = (sim_properties *)properties;
    *known = (sim_properties){.memory_bytes = UINT64_C(1) << 36, .major = 9};
    snprintf(known->name, sizeof known->name, "simulated device %d", device);
    return CUDA_OK;
}

cuda_status cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -1;
    SIM_CALL(SIM_IN_CONTEXT, CUDA_OK);
}

cuda_status cudaStreamCreateWithPriority(cuda_stream *stream, unsigned flags, int priority)
{
    (void)priority;
    return cudaStreamCreateWithFlags(stream, flags);
}

cuda_status cudaEventRecordWithFlags(cuda_event event, cuda_stream stream, unsigned flags)
{
    return flags == 0 ? cudaEventRecord(event, stream) : SIM_INVALID_VALUE;
}

/* NOLINTBEGIN(readability-non-const-parameter): CUDA's own signature */
cuda_status cudaStreamGetCaptureInfo(cuda_stream stream, unsigned *capture, cuda_word *number,
                                     cuda_graph *graph, struct CUgraphNode_st *const **nodes,
                                     const struct cudaGraphEdgeData_st **edges, size_t *count)
/* NOLINTEND(readability-non-const-parameter) */
{
    (void)number;
    (void)graph;
    (void)nodes;
    (void)edges;
    (void)count;
    return cudaStreamIsCapturing(stream, capture);
}

cuda_status cudaHostAlloc(void **memory, size_t size_bytes, unsigned flags)
{
    (void)flags;
    return cudaMallocHost(memory, size_bytes);
}

cuda_status cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *memory)
{
    sim_pointer *known = (sim_pointer *)attributes;
    unsigned keys[] = {CUDA_POINTER_MEMORY_TYPE, CUDA_POINTER_DEVICE};
    void *values[] = {&known->type, &known->device};
    sim_lock();
    (void)sim_current_device();
    sim_unlock();
    return cuPointerGetAttributes(2, keys, values, (uintptr_t)memory);
}

/* nvcc's code calls this before each launch. The real runtime would fail where torch does not look,
 * and leave a test with a kernel that silently did nothing. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): CUDA's own name */
unsigned __cudaPushCallConfiguration(void);
unsigned __cudaPushCallConfiguration(void)
{
    sim_lock();
    return sim_leave("cudaLaunchKernel", SIM_NOT_SUPPORTED);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
