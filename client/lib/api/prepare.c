/* ckptd_prepare. */
#include "client/lib/base/abi.h"
#include "client/lib/session/handle.h"
#include "client/lib/staging/layout.h"

/* With the lock. */
static ckptd_code prepare_slots(ckptd *handle, const save_layout *layout, uint64_t extra_bytes,
                                ckptd_error *error)
{
    TRY(sync_check_not_replaced(&handle->sync, error));
    TRY(daemon_sync_ensure(&handle->daemon, 0, error));
    const slot_request wanted = layout_slot_request(layout, extra_bytes, MESSAGE_USUAL_SLOTS);
    return slot_pool_prepare(&handle->pool, &wanted, layout_first_device(layout), error);
}

ckptd_code ckptd_prepare(ckptd *handle, const ckptd_tensor *tensors, size_t count,
                         uint64_t extra_bytes, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    save_layout layout;
    ckptd_code code = layout_make(tensors, count, false, handle->config.ranks, &layout, error);
    if (code != CKPTD_OK) {
        goto free_layout;
    }
    code = layout_check(&layout, extra_bytes, &handle->devices, error);
    if (code != CKPTD_OK) {
        goto free_layout;
    }
    sync_lock(&handle->sync);
    code = prepare_slots(handle, &layout, extra_bytes, error);
    sync_unlock_and_warn(&handle->sync);
free_layout:
    layout_free(&layout);
    return code;
}
