/* Finds the CUDA runtime, and puts its failures into words. */
#ifndef CKPTD_LIB_CUDA_RUNTIME_H
#define CKPTD_LIB_CUDA_RUNTIME_H

#include "ckptd.h"
#include "client/lib/cuda/api.h"

enum { CUDA_MAX_DEVICES = 64 };

/* Gives the process's one function table, from any thread. It creates no context. A failure is not
 * remembered, since the program may load a runtime later. It fails in a forked child. */
ckptd_code cuda_runtime_get(const cuda_api **api, ckptd_error *error);

/* Every runtime call's status passes through one of these two. They clear the thread's last error,
 * which the program shares with us and would take for its own. cuda_check sets the error
 * "<call>: <cause>". */
ckptd_code cuda_check(const cuda_api *api, cuda_status status, const char *call,
                      ckptd_error *error);
cuda_status cuda_forget(const cuda_api *api, cuda_status status);

#define CUDA_CALL(api, error, symbol, ...) \
    cuda_check(api, (api)->symbol(__VA_ARGS__), #symbol, error)

#endif
