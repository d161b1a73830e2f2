#include "client/lib/dialogue.h"

#include <inttypes.h>
#include <string.h>

#include "proto/base/text.h"

/* A save that has outlived this many daemons is probably what kills them. */
enum { MAX_DAEMONS_LOST = 5 };

/* Saves go out in order, so one that is still copying holds back those behind it. */
static pending *next_to_send(const ckptd *handle)
{
    pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        if (each->stage != PENDING_SENT) {
            return each->stage == PENDING_READY ? each : NULL;
        }
    }
    return NULL;
}

static bool wants_memory(const ckptd *handle)
{
    return handle->keeper.wanted_bytes > handle->keeper.slot_bytes;
}

bool dialogue_has_business(const ckptd *handle)
{
    return handle->link.connect_wanted || wants_memory(handle) || next_to_send(handle) != NULL;
}

static void compose_open(ckptd *handle, conversation *talk)
{
    json_out out = message_request("open");
    json_add_count(&out, out.root, "protocol", PROTOCOL_VERSION);
    json_add_text(&out, out.root, "path", handle->absolute_path);
    json_add_count(&out, out.root, "epoch", handle->era.number);
    json_add_text(&out, out.root, "writer", handle->writer.text);
    json_end(&out, &talk->output);
    talk->output_fds[talk->output_fd_count++] = handle->run.fd;
    talk->output_fds[talk->output_fd_count++] = handle->era.live_fd;
    talk->open_sent = true;
}

static void compose_reserve(ckptd *handle, uint64_t slot_bytes, unsigned slots, bool held)
{
    conversation *talk = &handle->link.talk;
    json_out out = message_request("reserve");
    json_add_count(&out, out.root, "slot_bytes", slot_bytes);
    json_add_count(&out, out.root, "slots", slots);
    json_add_flag(&out, out.root, "held", held);
    if (!held) {
        json_add_count(&out, out.root, "room_bytes", keeper_room_bytes(&handle->keeper));
    }
    json_end(&out, &talk->output);
    *(held ? &talk->told_bytes : &talk->asked_bytes) = slot_bytes;
}

void dialogue_compose(ckptd *handle)
{
    conversation *talk = &handle->link.talk;
    const keeper_state *keeper = &handle->keeper;
    const pending *save = next_to_send(handle);
    if (!talk->open_sent) {
        compose_open(handle, talk);
    } else if (talk->asked_bytes == 0 && talk->told_bytes != keeper->slot_bytes) {
        compose_reserve(handle, keeper->slot_bytes, keeper->granted, true);
    } else if (talk->asked_bytes == 0 && wants_memory(handle)) {
        compose_reserve(handle, keeper->wanted_bytes, MESSAGE_USUAL_SLOTS, false);
    } else if (save != NULL) {
        buffer_append(&talk->output, save->message.data, save->message.size);
        talk->output_fds[talk->output_fd_count++] = save->place->fd;
        talk->output_sequence = save->sequence;
    }
}

static void refuse_memory(ckptd *handle, const ckptd_error *cause)
{
    handle->keeper.wanted_bytes = 0;
    handle->keeper.refusal = *cause;
}

static void hear_reserve(ckptd *handle, json_in *in, const cJSON *reply, const ckptd_error *failure)
{
    conversation *talk = &handle->link.talk;
    keeper_state *keeper = &handle->keeper;
    if (json_flag(in, reply, "held")) {
        return;
    }
    if (failure != NULL && keeper->wanted_bytes == talk->asked_bytes) {
        refuse_memory(handle, failure);
    } else if (failure == NULL) {
        const uint64_t slots = json_count(in, reply, "slots");
        if (slots < 1 || slots > MESSAGE_USUAL_SLOTS || talk->asked_bytes == 0) {
            json_reject(in, "slots", "what was asked for, or fewer");
            return;
        }
        keeper->slot_bytes = talk->told_bytes = talk->asked_bytes;
        keeper->granted = (unsigned)slots;
        if (slots < MESSAGE_USUAL_SLOTS) {
            handle_warn(handle,
                        "%s: there is memory for only one slot of %s, so a "
                        "save waits until the one before it is durable",
                        handle->run.path, text_size(keeper->slot_bytes).text);
        }
    }
    talk->asked_bytes = 0;
}

static pending *find_sent(ckptd *handle, json_in *in, const cJSON *message)
{
    pending *save = ledger_find(&handle->saves, json_count(in, message, "sequence"));
    return save != NULL && save->stage == PENDING_SENT ? save : NULL;
}

static void hear_event(ckptd *handle, json_in *in, const cJSON *event, const ckptd_error *failure)
{
    const char *name = json_text(in, event, "event");
    if (strcmp(name, "warning") == 0) {
        handle_warn(handle, "%s", json_text(in, event, "message"));
    } else if (strcmp(name, "durable") == 0) {
        handle->stats.last_raw_bytes = json_count(in, event, "raw_bytes");
        handle->stats.last_stored_bytes = json_count(in, event, "stored_bytes");
        pending *save = find_sent(handle, in, event);
        if (save != NULL) {
            ledger_settle(handle, save, NULL);
        }
    } else if (strcmp(name, "failed") == 0 && failure != NULL) {
        pending *save = find_sent(handle, in, event);
        if (save != NULL) {
            ledger_settle(handle, save, failure);
        }
    }
}

static void fail_save(ckptd *handle, pending *save, const ckptd_error *cause)
{
    ckptd_error error = *cause;
    error_format_prefix(&error, "saving step %" PRId64, save->step);
    save->place->tainted = save->was_sent;
    ledger_settle(handle, save, &error);
}

static void hear_reply(ckptd *handle, json_in *in, const cJSON *reply, const ckptd_error *failure)
{
    conversation *talk = &handle->link.talk;
    const char *op = cJSON_GetStringValue(json_find(reply, "op"));
    op = op != NULL ? op : "";
    if (strcmp(op, "reserve") == 0) {
        hear_reserve(handle, in, reply, failure);
    } else if (strcmp(op, "save") == 0) {
        pending *save = find_sent(handle, in, reply);
        if (save != NULL && failure != NULL) {
            fail_save(handle, save, failure);
        }
    } else if (failure != NULL) {
        *in->error = *failure;
        in->code =
            error_prefix(in->error, "the daemon on %s", handle->link.daemon.place.socket.sun_path);
    } else if (strcmp(op, "open") == 0) {
        handle->stats.daemon_pid = (int64_t)json_count(in, reply, "pid");
        talk->self_started = strcmp(json_text(in, reply, "kind"), "self-started") == 0;
        talk->open_answered = handle->link.ever_answered = true;
        handle->link.connect_wanted = false;
        handle->link.failures_in_a_row = 0;
        handle->link.problem.code = CKPTD_OK;
    }
}

ckptd_code dialogue_hear(ckptd *handle, const char *line, size_t length, ckptd_error *error)
{
    cJSON *message = NULL;
    if (json_parse(line, length, CKPTD_ERR_PROTOCOL, &message, error) != CKPTD_OK) {
        return error_prefix(error, "a message from %s", handle->link.daemon.place.socket.sun_path);
    }
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    ckptd_error carried;
    const ckptd_error *failure =
        message_read_error(message, &carried) != CKPTD_OK ? &carried : NULL;
    if (json_find(message, "event") != NULL) {
        hear_event(handle, &in, message, failure);
    } else {
        hear_reply(handle, &in, message, failure);
    }
    cJSON_Delete(message);
    if (in.code == CKPTD_OK) {
        handle_advanced(handle);
    }
    return in.code;
}

void dialogue_give_up(ckptd *handle, const ckptd_error *cause)
{
    handle->link.connect_wanted = false;
    refuse_memory(handle, cause);
    for (pending *save = NULL; (save = next_to_send(handle)) != NULL;) {
        fail_save(handle, save, cause);
    }
}

void dialogue_rewind(ckptd *handle)
{
    pending *oldest = TAILQ_FIRST(&handle->saves.unsettled);
    const bool lost_work =
        oldest != NULL && oldest->stage == PENDING_SENT && handle->link.talk.open_answered;
    pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        each->stage = each->stage == PENDING_SENT ? PENDING_READY : each->stage;
    }
    if (!lost_work) {
        return;
    }
    ckptd_error error;
    error_format(&error, CKPTD_ERR_DAEMON, "the daemon (pid %" PRId64 ") went away",
                 handle->stats.daemon_pid);
    if (handle->link.talk.self_started) {
        error_format_suffix(&error, " (see %s" ADDRESS_LOG_SUFFIX ")",
                            handle->link.daemon.place.socket.sun_path);
    }
    if (++oldest->daemons_lost < MAX_DAEMONS_LOST) {
        handle_warn(handle, "%s before step %" PRId64 " was durable; sending it again",
                    error.message, oldest->step);
    } else {
        error_format_suffix(&error, ", for the %dth time during this save", MAX_DAEMONS_LOST);
        fail_save(handle, oldest, &error);
    }
}
