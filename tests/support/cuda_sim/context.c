/* Devices, contexts, per-thread state, and the failures that any call can meet. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/cuda_sim/state.h"

enum { STACK_DEPTH = 8, VERSION = 13000 };

struct CUctx_st {
    int device;
};

sim_state sim = {.lock = PTHREAD_MUTEX_INITIALIZER, .released = PTHREAD_COND_INITIALIZER};

static struct CUctx_st contexts[SIM_MAX_DEVICES];
static int device_count;
static cuda_status dead; /* what every call returns after a fork or a shutdown */
static struct {
    char call[64];
    unsigned skip;
    unsigned times;
    cuda_status status;
} planned;

static _Thread_local cuda_context stack[STACK_DEPTH];
static _Thread_local unsigned depth;
static _Thread_local unsigned capture_mode;
static _Thread_local cuda_status last_error;

void sim_abort(const char *rule)
{
    fprintf(stderr, "simulated CUDA: broken rule: %s\n", rule);
    abort();
}

void *sim_zeroed(size_t size_bytes)
{
    void *memory = calloc(1, size_bytes > 0 ? size_bytes : 1);
    if (memory == NULL) {
        abort();
    }
    return memory;
}

static void after_fork(void)
{
    if (sim.counts[CUDA_SIM_CALLS] > 0) {
        dead = CUDA_NOT_INITIALIZED;
    }
    sim_unlock();
}

static int setting(const char *name, int fallback)
{
    const char *text = getenv(name);
    return text != NULL ? (int)strtol(text, NULL, 10) : fallback;
}

static void set_up(void)
{
    device_count = setting("CKPTD_SIM_DEVICES", 4);
    sim_require(device_count >= 0 && device_count <= SIM_MAX_DEVICES, "at most 16 devices");
    sim.dropped_waits = (unsigned)setting("CKPTD_SIM_DROP_WAITS", 0);
    pthread_atfork(sim_lock, sim_unlock, after_fork);
}

void sim_lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    pthread_mutex_lock(&sim.lock);
}

void sim_unlock(void)
{
    pthread_mutex_unlock(&sim.lock);
}

void sim_create_context(int device)
{
    sim_require(device >= 0 && device < device_count, "the device exists");
    contexts[device].device = device;
    sim.counts[CUDA_SIM_CONTEXTS] |= UINT64_C(1) << device;
}

static cuda_status set_device(int device)
{
    if (device < 0 || device >= device_count) {
        return SIM_BAD_DEVICE;
    }
    sim_create_context(device);
    depth = depth > 0 ? depth : 1;
    stack[depth - 1] = &contexts[device];
    return CUDA_OK;
}

int sim_current_device(void)
{
    if (depth == 0) {
        sim_require(set_device(0) == CUDA_OK, "there is a device");
    }
    return stack[depth - 1]->device;
}

int sim_peek_device(void)
{
    return depth > 0 ? stack[depth - 1]->device : 0;
}

static cuda_status planned_failure(const char *call)
{
    if (planned.times == 0 || strcmp(call, planned.call) != 0) {
        return CUDA_OK;
    }
    if (planned.skip > 0) {
        planned.skip--;
        return CUDA_OK;
    }
    planned.times--;
    return planned.status;
}

cuda_status sim_enter(const char *call, unsigned needs)
{
    sim_lock();
    sim.counts[CUDA_SIM_CALLS]++;
    if (dead != CUDA_OK || device_count == 0) {
        return dead != CUDA_OK ? dead : CUDA_NO_DEVICE;
    }
    if (needs != SIM_ANYWHERE && sim.sticky[sim_current_device()] != CUDA_OK) {
        return sim.sticky[sim_current_device()];
    }
    if (needs == SIM_UNSAFE && sim.global_captures > 0 && capture_mode == GPU_CAPTURE_MODE_GLOBAL) {
        sim.capture_breaks++;
        return SIM_CAPTURE_UNSUPPORTED;
    }
    return planned_failure(call);
}

cuda_status sim_leave(const char *call, cuda_status status)
{
    sim_unlock();
    if (status != CUDA_OK && strncmp(call, "cuda", 4) == 0) {
        last_error = status;
    }
    return status;
}

cuda_status cudaGetLastError(void)
{
    const cuda_status status = last_error;
    last_error = CUDA_OK;
    return status;
}

const char *cudaGetErrorString(cuda_status status)
{
    return status == CUDA_ILLEGAL_ADDRESS ? "simulated illegal memory access" : "simulated failure";
}

static cuda_status answer(int *target, int value)
{
    *target = value;
    return CUDA_OK;
}

cuda_status cudaGetDeviceCount(int *count)
{
    SIM_CALL(SIM_ANYWHERE, answer(count, device_count));
}

cuda_status cudaRuntimeGetVersion(int *version)
{
    SIM_CALL(SIM_ANYWHERE, answer(version, VERSION));
}

cuda_status cudaDriverGetVersion(int *version)
{
    SIM_CALL(SIM_ANYWHERE, answer(version, VERSION));
}

cuda_status cudaSetDevice(int device)
{
    SIM_CALL(SIM_ANYWHERE, set_device(device));
}

static cuda_status exchange_mode(unsigned *mode)
{
    (void)sim_current_device();
    const unsigned before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_OK;
}

cuda_status cudaThreadExchangeStreamCaptureMode(unsigned *mode)
{
    SIM_CALL(SIM_ANYWHERE, exchange_mode(mode));
}

/* A device's handle is not its ordinal, so that code which skips cuDeviceGet fails. */
enum { HANDLE_BASE = 100 };

cuda_status cuDeviceGet(int *handle, int device)
{
    SIM_CALL(SIM_ANYWHERE, device >= 0 && device < device_count
                               ? answer(handle, HANDLE_BASE + device)
                               : SIM_BAD_DEVICE);
}

static cuda_status name_device(char *name, int size_bytes, int handle)
{
    snprintf(name, (size_t)size_bytes, "simulated device %d", handle - HANDLE_BASE);
    return CUDA_OK;
}

cuda_status cuDeviceGetName(char *name, int size_bytes, int handle)
{
    SIM_CALL(SIM_ANYWHERE, name_device(name, size_bytes, handle));
}

static cuda_status retain(cuda_context *context, int device)
{
    sim_create_context(device);
    *context = &contexts[device];
    return CUDA_OK;
}

cuda_status cuDevicePrimaryCtxRetain(cuda_context *context, int handle)
{
    SIM_CALL(SIM_ANYWHERE, retain(context, handle - HANDLE_BASE));
}

static cuda_status push(cuda_context context)
{
    sim_require(context != NULL && depth < STACK_DEPTH, "every context pushed is popped");
    stack[depth++] = context;
    return CUDA_OK;
}

cuda_status cuCtxPushCurrent_v2(cuda_context context)
{
    SIM_CALL(SIM_ANYWHERE, push(context));
}

static cuda_status top(cuda_context *context, unsigned popped)
{
    *context = depth > 0 ? stack[depth - 1] : NULL;
    depth -= popped;
    return CUDA_OK;
}

cuda_status cuCtxPopCurrent_v2(cuda_context *context)
{
    SIM_CALL(SIM_ANYWHERE, depth > 0 ? top(context, 1) : SIM_NO_CONTEXT);
}

cuda_status cuCtxGetCurrent(cuda_context *context)
{
    SIM_CALL(SIM_ANYWHERE, top(context, 0));
}

void cuda_sim_fail(const char *call, unsigned skip, unsigned times, unsigned status)
{
    sim_lock();
    snprintf(planned.call, sizeof planned.call, "%s", call);
    planned.skip = skip;
    planned.times = times;
    planned.status = status;
    sim_unlock();
}

void cuda_sim_shut_down(void)
{
    sim_lock();
    dead = CUDA_UNLOADING;
    sim_unlock();
}

uint64_t cuda_sim_count(cuda_sim_counter counter)
{
    sim_lock();
    const uint64_t count = sim.counts[counter];
    sim_unlock();
    return count;
}
