#include "client/lib/session/daemon_replies.h"

#include <inttypes.h>
#include <string.h>

#include "client/lib/session/daemon_requests.h"
#include "common/util/pages.h"

typedef struct heard {
    ckptd *handle;
    const cJSON *message;
    json_in in;
    const ckptd_error *failure; /* that the message carries, or NULL */
    pending *save;              /* that it is about, or NULL */
} heard;

static uint64_t count_of(heard *news, const char *key)
{
    return json_count(&news->in, news->message, key);
}

static void hear_refusal(heard *news)
{
    if (news->failure != NULL) {
        *news->in.error = *news->failure;
        news->in.code = error_prefix(news->in.error, "the daemon on %s",
                                     news->handle->link.daemon.place.socket.sun_path);
    }
}

static void inherit_slot(heard *news, const cJSON *offer)
{
    ckptd *handle = news->handle;
    conversation *talk = &handle->link.talk;
    slot_contents held = {.step = (int64_t)json_count(&news->in, offer, "step")};
    held.table_offset = json_count(&news->in, offer, "table_offset");
    held.table_bytes = json_count(&news->in, offer, "table_bytes");
    const int fd = inbox_take_fd(&talk->input);
    if (fd >= 0) {
        slot_pool_inherit(handle, fd, &held);
    }
}

static void hear_open(heard *news)
{
    ckptd *handle = news->handle;
    conversation *talk = &handle->link.talk;
    if (news->failure != NULL) {
        talk->is_limited =
            connection_minds_limits(handle) && json_flag(&news->in, news->message, "limited");
        talk->is_draining = json_flag(&news->in, news->message, "draining");
        hear_refusal(news);
        if (news->failure->code == CKPTD_ERR_UNSUPPORTED) {
            error_format_suffix(news->in.error,
                                "; restart that daemon from this job's release, or set "
                                "CKPTD_SOCKET to a private path so that the job starts its own");
        }
        return;
    }
    handle->stats.daemon_pid = (int64_t)count_of(news, "pid");
    talk->self_started = strcmp(json_text(&news->in, news->message, "kind"), "self-started") == 0;
    talk->takes_reports = json_flag(&news->in, news->message, "takes_reports");
    talk->open_answered = handle->link.ever_answered = true;
    handle->link.connect_wanted = false;
    handle->link.failures_in_a_row = handle->link.limited_in_a_row = 0;
    handle->link.problem.code = CKPTD_OK;
    if (json_find(news->message, "slot") != NULL) {
        inherit_slot(news, json_find(news->message, "slot"));
    }
}

static void hear_reserve(heard *news)
{
    conversation *talk = &news->handle->link.talk;
    hear_refusal(news);
    if (news->failure != NULL || json_flag(&news->in, news->message, "held")) {
        return;
    }
    const uint64_t slot_bytes = count_of(news, "slot_bytes");
    const uint64_t slots = count_of(news, "slots");
    if (talk->request == 0 || slots < 1 || slots > talk->asked.slots || slot_bytes == 0 ||
        slot_bytes > talk->asked.size_bytes || slot_bytes % HUGE_PAGE_BYTES != 0) {
        json_reject(&news->in, "slots", "what was asked for, or less");
        return;
    }
    talk->told = (need){.size_bytes = slot_bytes, .slots = (unsigned)slots};
    reservation_receive(news->handle, talk->request, slot_bytes, (unsigned)slots);
    talk->request = 0;
}

static void hear_receipt(heard *news)
{
    if (news->save != NULL && news->failure != NULL) {
        daemon_requests_fail(news->handle, news->save, news->failure);
    }
}

/* Even a refusal is no reason to disturb the saves. */
static void hear_report(heard *news)
{
    news->handle->link.talk.report_unanswered = false;
}

static void hear_warning(heard *news)
{
    handle_warn(news->handle, "%s", json_text(&news->in, news->message, "message"));
}

static void hear_durable(heard *news)
{
    ckptd *handle = news->handle;
    if (news->save == NULL) {
        return;
    }
    handle->stats.last_raw_bytes = count_of(news, "raw_bytes");
    handle->stats.last_stored_bytes = count_of(news, "stored_bytes");
    const uint64_t nan_tensors = json_count_or(&news->in, news->message, "nan_tensors", 0);
    if (nan_tensors > 0 && handle->rank == 0 && handle_is_worth_warning(++handle->nan_saves)) {
        handle_warn(
            handle,
            "%s: step %" PRId64 " was saved with NaN in %" PRIu64 " of its tensors. The "
            "newest checkpoint without NaN is never pruned; `ckptctl show` names the tensors",
            handle->run.path, news->save->step, nan_tensors);
    }
    ledger_settle(handle, news->save, NULL);
}

static void hear_settled(heard *news)
{
    if (news->save != NULL) {
        news->save->cancelled = json_flag(&news->in, news->message, "cancelled");
        ledger_settle(news->handle, news->save, news->failure);
    }
}

static void hear_superseded(heard *news)
{
    if (news->save != NULL && news->save->memory_only) {
        ledger_supersede(news->handle, news->save);
    }
}

static void hear_released(heard *news)
{
    if (news->save != NULL && news->save->await_message.size > 0) {
        ledger_release(news->handle, news->save);
    }
}

static void hear_room(heard *news)
{
    const uint64_t consumed_bytes = count_of(news, "consumed_bytes");
    if (news->save != NULL) {
        window *ring = &news->save->ring;
        ring->is_open = true;
        ring->consumed_bytes =
            size_min(size_max(ring->consumed_bytes, consumed_bytes), ring->filled_bytes);
    }
}

static const struct {
    const char *key;
    const char *name;
    void (*hear)(heard *news);
} kinds[] = {
    {"op", "open", hear_open},          {"op", "reserve", hear_reserve},
    {"op", "save", hear_receipt},       {"op", "remove", hear_receipt},
    {"event", "durable", hear_durable}, {"event", "failed", hear_settled},
    {"event", "removed", hear_settled}, {"event", "superseded", hear_superseded},
    {"event", "room", hear_room},       {"event", "released", hear_released},
    {"op", "await", hear_receipt},      {"event", "warning", hear_warning},
    {"op", "report", hear_report},
};

static void dispatch(heard *news)
{
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        const char *name = cJSON_GetStringValue(json_find(news->message, kinds[i].key));
        if (name != NULL && strcmp(name, kinds[i].name) == 0) {
            kinds[i].hear(news);
            return;
        }
    }
    if (json_find(news->message, "event") == NULL) {
        hear_refusal(news);
    }
}

ckptd_code daemon_replies_take(ckptd *handle, const char *line, size_t length, ckptd_error *error)
{
    cJSON *message = NULL;
    if (json_parse(line, length, CKPTD_ERR_PROTOCOL, &message, error) != CKPTD_OK) {
        return error_prefix(error, "a message from %s", handle->link.daemon.place.socket.sun_path);
    }
    heard news = {handle, message, {CKPTD_ERR_PROTOCOL, error, CKPTD_OK}, NULL, NULL};
    ckptd_error carried;
    if (message_read_error(message, &carried) != CKPTD_OK) {
        news.failure = &carried;
    }
    pending *save = ledger_find(&handle->saves, json_count_or(&news.in, message, "sequence", 0));
    news.save = save != NULL && save->stage == PENDING_SENT ? save : NULL;
    dispatch(&news);
    cJSON_Delete(message);
    if (news.in.code == CKPTD_OK) {
        handle_advanced(handle);
    }
    return news.in.code;
}
