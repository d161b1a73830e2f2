/* ckptd_report_refusal and ckptd_report_crash. */
#include <inttypes.h>

#include "client/lib/session/handle.h"

void ckptd_report_refusal(ckptd *handle, int64_t step, const char *reason)
{
    ckptd_error cause;
    if (handle_check(handle, &cause) != CKPTD_OK) {
        return;
    }
    error_format(&cause, CKPTD_ERR_INVALID, "%s", reason != NULL ? reason : "no reason was given");
    if (step < 0) {
        error_format_prefix(&cause, "a save was refused");
    } else {
        error_format_prefix(&cause, "step %" PRId64 " was not saved", step);
    }
    sync_lock(&handle->sync);
    trainer_report_failure(&handle->report, handle->saves.last_sequence, step, &cause);
    daemon_sync_offer_report(&handle->daemon);
    sync_unlock(&handle->sync);
}

void ckptd_report_crash(ckptd *handle)
{
    ckptd_error ignored;
    if (handle_check(handle, &ignored) != CKPTD_OK) {
        return;
    }
    sync_lock(&handle->sync);
    handle->report.has_crashed = true;
    sync_unlock(&handle->sync);
}
