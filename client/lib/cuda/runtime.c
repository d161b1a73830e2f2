#include "client/lib/cuda/runtime.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util/error.h"
#include "common/util/size.h"
#include "common/util/text.h"

static const char *const sonames[] = {"libcudart.so.13", "libcudart.so.12"};

/* nvcc links the runtime statically by default, so a CUDA program's loader path may lack it. */
static const char *const toolkit_paths[] = {"/usr/local/cuda/lib64/libcudart.so.13",
                                            "/usr/local/cuda/lib64/libcudart.so.12"};

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;
static cuda_api table;
static atomic_bool loaded;
static _Atomic pid_t owner_pid;

static const char *advice(cuda_status status)
{
    if (status == CUDA_ILLEGAL_ADDRESS || status == CUDA_LAUNCH_TIMEOUT || status == CUDA_ASSERT ||
        (status >= CUDA_HARDWARE_STACK && status <= CUDA_LAUNCH_FAILURE)) {
        return "; this can come from any earlier kernel, and lasts until the process exits";
    }
    switch (status) {
    case CUDA_NOT_INITIALIZED:
        return "; a process that was forked after CUDA was used cannot use it";
    case CUDA_UNLOADING:
        return "; the process is exiting, so close the handle before that";
    case CUDA_STUB_DRIVER:
    case CUDA_OLD_DRIVER:
        return "; no NVIDIA driver is installed, or it is older than this runtime needs (580 for "
               "CUDA 13, 525 for CUDA 12)";
    case CUDA_NO_DEVICE:
        return "; check CUDA_VISIBLE_DEVICES";
    case CUDA_BAD_HANDLE:
        return "; a tensor's stream must be a live stream of the tensor's device";
    default:
        return "";
    }
}

cuda_status cuda_forget(const cuda_api *api, cuda_status status)
{
    if (status != CUDA_OK) {
        (void)api->cudaGetLastError();
    }
    return status;
}

ckptd_code cuda_check(const cuda_api *api, cuda_status status, const char *call, ckptd_error *error)
{
    if (cuda_forget(api, status) == CUDA_OK) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_CUDA, "%s: %s (CUDA error %u)%s", call,
                     api->cudaGetErrorString(status), status, advice(status));
}

typedef struct binding {
    const char *symbol;
    size_t offset;
} binding;

#define BINDING(result, symbol, ...) {#symbol, offsetof(cuda_api, symbol)},
static const binding runtime_calls[] = {CUDA_RUNTIME_CALLS(BINDING)};
static const binding driver_calls[] = {CUDA_DRIVER_CALLS(BINDING)};

static ckptd_code bind_calls(void *library, const binding *calls, size_t count, ckptd_error *error)
{
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, calls[i].symbol);
        if (address == NULL) {
            return error_set(error, CKPTD_ERR_CUDA, "%s is missing; CUDA 12 or 13 is needed",
                             calls[i].symbol);
        }
        memcpy((char *)&table + calls[i].offset, &address, sizeof address);
    }
    return CKPTD_OK;
}

/* The driver is the one that the runtime links, if any, else the one that it has just opened. */
static ckptd_code bind_driver(ckptd_error *error)
{
    table.driver = dlsym(table.runtime, driver_calls[0].symbol) != NULL
                       ? table.runtime
                       : dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (table.driver == NULL) {
        return error_set(error, CKPTD_ERR_CUDA, "%s", dlerror());
    }
    return bind_calls(table.driver, driver_calls, COUNT_OF(driver_calls), error);
}

static ckptd_code bind_all(ckptd_error *error)
{
    TRY(bind_calls(table.runtime, runtime_calls, COUNT_OF(runtime_calls), error));
    TRY(CUDA_CALL(&table, error, cudaGetDeviceCount, &table.device_count));
    if (table.device_count > CUDA_MAX_DEVICES) {
        table.device_count = CUDA_MAX_DEVICES;
    }
    return bind_driver(error);
}

static ckptd_code adopt(void *runtime, const char *name, ckptd_error *error)
{
    table.runtime = runtime;
    snprintf(table.name, sizeof table.name, "%s", name);
    return bind_all(error) == CKPTD_OK ? CKPTD_OK : error_prefix(error, "%s", name);
}

static void *open_loaded(size_t version)
{
    return dlopen(sonames[version], RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
}

static void *open_installed(size_t version)
{
    void *runtime = dlopen(sonames[version], RTLD_NOW | RTLD_LOCAL);
    return runtime != NULL ? runtime : dlopen(toolkit_paths[version], RTLD_NOW | RTLD_LOCAL);
}

/* Takes the first that works, preferring those that the process has. Any package may have loaded
 * 13 on a machine whose driver runs only 12. The error has every runtime's own. */
static ckptd_code search(ckptd_error *error)
{
    static void *(*const openers[])(size_t) = {open_loaded, open_installed};
    bool was_tried[COUNT_OF(sonames)] = {false};
    ckptd_error failures = {CKPTD_OK, ""};
    for (size_t opener = 0; opener < COUNT_OF(openers); opener++) {
        for (size_t version = 0; version < COUNT_OF(sonames); version++) {
            void *runtime = was_tried[version] ? NULL : openers[opener](version);
            if (runtime == NULL) {
                continue;
            }
            if (adopt(runtime, sonames[version], error) == CKPTD_OK) {
                return CKPTD_OK;
            }
            was_tried[version] = true;
            if (failures.code != CKPTD_OK) {
                error_format_prefix(error, "%s. Then", failures.message);
            }
            failures = *error;
        }
    }
    if (failures.code == CKPTD_OK) {
        return error_set(error, CKPTD_ERR_CUDA,
                         "neither %s nor %s was found; put one on LD_LIBRARY_PATH or name it in "
                         "CKPTD_CUDART",
                         sonames[0], sonames[1]);
    }
    for (size_t version = 0; version < COUNT_OF(sonames); version++) {
        if (!was_tried[version]) {
            error_format_suffix(error, ". No %s was found to try instead", sonames[version]);
        }
    }
    return error_code(error);
}

static ckptd_code load(ckptd_error *error)
{
    char trimmed[PATH_MAX];
    const char *path = text_copy_trimmed(secure_getenv("CKPTD_CUDART"), trimmed, sizeof trimmed);
    if (path != NULL) {
        void *runtime = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (runtime == NULL) {
            return error_set(error, CKPTD_ERR_CUDA, "CKPTD_CUDART: %s", dlerror());
        }
        return adopt(runtime, path, error);
    }
    return search(error);
}

ckptd_code cuda_runtime_get(const cuda_api **api, ckptd_error *error)
{
    /* This comes before the lock, which a child may have inherited locked. */
    const pid_t pid = getpid();
    pid_t owner = 0;
    if (!atomic_compare_exchange_strong(&owner_pid, &owner, pid) && owner != pid) {
        return error_set(error, CKPTD_ERR_CUDA,
                         "CUDA cannot be used: this process was forked from process %d, which "
                         "had used it; start workers with spawn or exec",
                         (int)owner);
    }
    ckptd_code code = CKPTD_OK;
    if (!loaded) {
        ckptd_error cause;
        pthread_mutex_lock(&load_lock);
        if (!loaded && load(&cause) != CKPTD_OK) {
            code = error_set(error, CKPTD_ERR_CUDA, "CUDA cannot be used: %s", cause.message);
        }
        loaded = code == CKPTD_OK;
        pthread_mutex_unlock(&load_lock);
    }
    *api = &table;
    return code;
}
