/* Our spelling of CUDA's ABI against the Toolkit's headers and libraries. Most of it is checked
 * by the compiler. */
#include <criterion/criterion.h>

#ifndef TOOLKIT_CUDART

Test(toolkit, agrees_with_our_function_table)
{
    cr_skip_test("the CUDA Toolkit is not installed");
}

#else

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/cuda/runtime.h"
#include "tests/support/cuda_sim/torch.h"
#include "tests/system/gpu/api.h"

/* An enum is compatible with its underlying type, so this is an exact check. */
#define SAME_TYPE(result, symbol, ...) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(symbol), result(__VA_ARGS__)), #symbol);
CUDA_RUNTIME_CALLS(SAME_TYPE)
CUDA_DRIVER_CALLS(SAME_TYPE)
GPU_RUNTIME_CALLS(SAME_TYPE)
GPU_DRIVER_CALLS(SAME_TYPE)

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours)
SAME(CUDA_OK, cudaSuccess);
SAME(CUDA_OK, CUDA_SUCCESS);
SAME(CUDA_NOT_INITIALIZED, cudaErrorInitializationError);
SAME(CUDA_NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED);
SAME(CUDA_UNLOADING, cudaErrorCudartUnloading);
SAME(CUDA_UNLOADING, CUDA_ERROR_DEINITIALIZED);
SAME(CUDA_STUB_DRIVER, cudaErrorStubLibrary);
SAME(CUDA_OLD_DRIVER, cudaErrorInsufficientDriver);
SAME(CUDA_NO_DEVICE, cudaErrorNoDevice);
SAME(CUDA_BAD_HANDLE, cudaErrorInvalidResourceHandle);
SAME(CUDA_NOT_READY, cudaErrorNotReady);
SAME(CUDA_ILLEGAL_ADDRESS, cudaErrorIllegalAddress);
SAME(CUDA_ILLEGAL_ADDRESS, CUDA_ERROR_ILLEGAL_ADDRESS);
SAME(CUDA_LAUNCH_TIMEOUT, cudaErrorLaunchTimeout);
SAME(CUDA_ASSERT, cudaErrorAssert);
SAME(CUDA_HARDWARE_STACK, cudaErrorHardwareStackError);
SAME(CUDA_LAUNCH_FAILURE, cudaErrorLaunchFailure);
SAME(CUDA_CAPTURE_IMPLICIT, cudaErrorStreamCaptureImplicit);
SAME(CUDA_REGISTER_PORTABLE, cudaHostRegisterPortable);
SAME(CUDA_STREAM_NON_BLOCKING, cudaStreamNonBlocking);
SAME(CUDA_EVENT_BLOCKING_SYNC, cudaEventBlockingSync);
SAME(CUDA_EVENT_NO_TIMING, cudaEventDisableTiming);
SAME(CUDA_COPY_TO_DEVICE, cudaMemcpyHostToDevice);
SAME(CUDA_COPY_TO_HOST, cudaMemcpyDeviceToHost);
SAME(CUDA_CAPTURE_NONE, cudaStreamCaptureStatusNone);
SAME(CUDA_CAPTURE_MODE_RELAXED, cudaStreamCaptureModeRelaxed);
SAME(CUDA_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
SAME(CUDA_POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED);
SAME(CUDA_POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME(CUDA_MEMORY_DEVICE, CU_MEMORYTYPE_DEVICE);

SAME(GPU_CAPTURE_MODE_GLOBAL, cudaStreamCaptureModeGlobal);
SAME(GPU_ATTACH_GLOBAL, cudaMemAttachGlobal);
SAME(GPU_ALLOCATION_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(GPU_LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE);
SAME(GPU_ACCESS_READ_WRITE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
SAME(sizeof(gpu_allocation), sizeof(CUmemAllocationProp));
SAME(offsetof(gpu_allocation, type), offsetof(CUmemAllocationProp, type));
SAME(offsetof(gpu_allocation, location_type), offsetof(CUmemAllocationProp, location.type));
SAME(offsetof(gpu_allocation, device), offsetof(CUmemAllocationProp, location.id));
SAME(sizeof(gpu_access), sizeof(CUmemAccessDesc));
SAME(offsetof(gpu_access, device), offsetof(CUmemAccessDesc, location.id));
SAME(offsetof(gpu_access, flags), offsetof(CUmemAccessDesc, flags));

#if CUDART_VERSION >= 13000
SIM_TORCH_CALLS(SAME_TYPE)
SAME(offsetof(sim_properties, memory_bytes), offsetof(struct cudaDeviceProp, totalGlobalMem));
SAME(offsetof(sim_properties, major), offsetof(struct cudaDeviceProp, major));
SAME(offsetof(sim_pointer, type), offsetof(struct cudaPointerAttributes, type));
SAME(offsetof(sim_pointer, device), offsetof(struct cudaPointerAttributes, device));
#endif

#define EXPORTED(result, symbol, ...) cr_expect_not_null(dlsym(library, #symbol), #symbol);

Test(toolkit, the_runtime_exports_our_calls)
{
    void *library = dlopen(TOOLKIT_CUDART, RTLD_NOW | RTLD_LOCAL);
    cr_assert_not_null(library, "%s", dlerror());
    CUDA_RUNTIME_CALLS(EXPORTED)
    GPU_RUNTIME_CALLS(EXPORTED)
}

Test(toolkit, the_driver_exports_our_calls)
{
    void *library = dlopen(TOOLKIT_DRIVER, RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        cr_skip_test("the Toolkit has no stub of the driver");
    }
    CUDA_DRIVER_CALLS(EXPORTED)
    GPU_DRIVER_CALLS(EXPORTED)
}

Test(toolkit, the_real_runtime_with_no_gpu_gives_a_reason)
{
    const cuda_api *api = NULL;
    ckptd_error error;
    setenv("CKPTD_CUDART", TOOLKIT_CUDART, 1);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    cr_assert_eq(cuda_runtime_get(&api, &error), CKPTD_ERR_CUDA);
    cr_assert(strstr(error.message, "NVIDIA driver") || strstr(error.message, "VISIBLE_DEVICES"),
              "%s", error.message);
}

#endif
