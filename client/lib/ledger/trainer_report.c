#include "client/lib/ledger/trainer_report.h"

#include <inttypes.h>

#include "client/lib/session/handle.h"

/* News is no reason to look for a daemon, so it waits for the next connection. */
static void announce(ckptd *handle)
{
    handle->news.has_news = true;
    if (trainer_report_is_due(handle)) {
        connection_wake(handle);
    }
}

void trainer_report_accepted(ckptd *handle, uint64_t sequence, int64_t step)
{
    handle->news.accepted_sequence = sequence;
    handle->news.accepted_step = step;
    announce(handle);
}

void trainer_report_stall(ckptd *handle, uint64_t stall_ns)
{
    untold *news = &handle->news;
    if (news->stall_count < TRAINER_REPORT_MAX_STALLS) {
        news->stalls_us[news->stall_count++] = stall_ns / 1000;
    }
    announce(handle);
}

void trainer_report_failure(ckptd *handle, uint64_t sequence, int64_t step,
                            const ckptd_error *cause)
{
    untold *news = &handle->news;
    if (news->failure_count++ == 0 || sequence >= news->failed_sequence) {
        news->failed_sequence = sequence;
        news->failed_step = step;
        news->failure = *cause;
    }
    announce(handle);
}

/* One at a time, so that reports cannot fill the socket of a daemon that is not reading. */
bool trainer_report_is_due(const ckptd *handle)
{
    const conversation *talk = &handle->link.talk;
    return handle->news.has_news && talk->takes_reports && !talk->close_sent &&
           (!talk->report_unanswered || handle->link.goodbye_wanted);
}

static void add_failures(const untold *news, json_out *out)
{
    cJSON *failures = json_add_object(out, out->root, "failures");
    json_add_count(out, failures, "count", news->failure_count);
    json_add_count(out, failures, "sequence", news->failed_sequence);
    if (news->failed_step >= 0) {
        json_add_count(out, failures, "step", (uint64_t)news->failed_step);
    }
    message_add_error(out, failures, "error", &news->failure);
}

void trainer_report_compose(ckptd *handle, buffer *output)
{
    untold *news = &handle->news;
    json_out out = message_request("report");
    json_add_count(&out, out.root, "busy_waits", handle->stats.busy_waits);
    json_add_count(&out, out.root, "saves_skipped", handle->stats.saves_skipped);
    cJSON *stalls = json_add_array(&out, out.root, "stalls_us");
    for (size_t i = 0; i < news->stall_count; i++) {
        json_add_count(&out, stalls, NULL, news->stalls_us[i]);
    }
    if (news->accepted_sequence != 0) {
        cJSON *accepted = json_add_object(&out, out.root, "accepted");
        json_add_count(&out, accepted, "sequence", news->accepted_sequence);
        json_add_count(&out, accepted, "step", (uint64_t)news->accepted_step);
    }
    if (news->failure_count > 0) {
        add_failures(news, &out);
    }
    json_end(&out, output);
    news->has_news = false;
    news->stall_count = news->failure_count = 0;
    handle->link.talk.report_unanswered = true;
}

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
    pthread_mutex_lock(&handle->mutex);
    trainer_report_failure(handle, handle->saves.last_sequence, step, &cause);
    pthread_mutex_unlock(&handle->mutex);
}

void ckptd_report_crash(ckptd *handle)
{
    ckptd_error ignored;
    if (handle_check(handle, &ignored) != CKPTD_OK) {
        return;
    }
    pthread_mutex_lock(&handle->mutex);
    handle->news.has_crashed = true;
    pthread_mutex_unlock(&handle->mutex);
}
