/* ckptd_fence, ckptd_finish_copy and ckptd_abandon. */
#include "client/lib/base/abi.h"
#include "client/lib/session/handle.h"

ckptd_code ckptd_fence(ckptd *handle, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    sync_lock(&handle->sync);
    const ckptd_code code = fence_all(&handle->fence, error);
    sync_unlock_and_warn(&handle->sync);
    return code;
}

ckptd_code ckptd_finish_copy(ckptd *handle, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    sync_lock(&handle->sync);
    const ckptd_code code = fence_finish_copy(&handle->fence, error);
    sync_unlock_and_warn(&handle->sync);
    return code;
}

ckptd_code ckptd_abandon(ckptd *handle, const char *reason, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    sync_lock(&handle->sync);
    const ckptd_code code =
        fence_abandon(&handle->fence, reason != NULL ? reason : "it was abandoned", error);
    sync_unlock_and_warn(&handle->sync);
    return code;
}
