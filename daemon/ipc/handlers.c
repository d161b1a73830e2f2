#include "daemon/ipc/handlers.h"

#include <inttypes.h>
#include <string.h>

#include "common/util/forkguard.h"
#include "daemon/ipc/drain.h"
#include "daemon/ipc/watch.h"
#include "daemon/memory/budget.h"
#include "daemon/monitor/metrics.h"
#include "daemon/monitor/recorder.h"
#include "daemon/monitor/status.h"
#include "daemon/os/log.h"

/* No machine has this much, and sums of it cannot overflow. */
#define MAX_SLOT_BYTES (UINT64_C(1) << 46)

typedef struct request {
    connection *client;
    const cJSON *message;
    int fds[2];      /* a handler that keeps one sets it to -1 */
    bool understood; /* its op is known, and so how many descriptors are its own */
    json_out reply;
    bool answered_later;
    snapshot handed; /* a slot that goes with the reply */
    ckptd_error error;
} request;

static int keep_fd(request *self, size_t index)
{
    const int fd = self->fds[index];
    self->fds[index] = -1;
    return fd;
}

static ckptd_code handle_status(request *self)
{
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    const bool with_history = json_flag(&in, self->message, "history");
    TRY(in.code);
    status_describe(self->client->owner, with_history, &self->reply);
    return CKPTD_OK;
}

static ckptd_code handle_metrics(request *self)
{
    buffer text = {0};
    metrics_write(self->client->owner, &text);
    ckptd_code code = CKPTD_OK;
    if (text.failed) {
        code = error_no_memory(&self->error);
    } else if (text.size > MESSAGE_MAX_REPLY_BYTES / 2) {
        code = error_set(&self->error, CKPTD_ERR_LIMIT,
                         "the metrics are over 4 MiB, as the runs have such long paths; "
                         "--metrics-file has no such limit");
    } else {
        json_add_text(&self->reply, self->reply.root, "text", text.data);
    }
    buffer_free(&text);
    return code;
}

/* A trainer must never wait behind a drain, or be dropped as a watcher. */
static ckptd_code check_no_run(request *self)
{
    return self->client->run == NULL
               ? CKPTD_OK
               : error_set(&self->error, CKPTD_ERR_PROTOCOL,
                           "this connection has opened a run, so use another for that");
}

static ckptd_code handle_watch(request *self)
{
    TRY(check_no_run(self));
    status_identify(self->client->owner, &self->reply);
    json_add_flag(&self->reply, self->reply.root, "draining", self->client->owner->draining);
    watch_subscribe(self->client);
    return CKPTD_OK;
}

static ckptd_code handle_drain(request *self)
{
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    const bool then_stop = json_flag(&in, self->message, "stop");
    TRY(in.code);
    TRY(check_no_run(self));
    /* A save call returns once its message is sent, which may be before that is read. */
    run *each = NULL;
    TAILQ_FOREACH (each, &self->client->owner->runs, link) {
        if (each->client != NULL) {
            connection_catch_up(each->client);
        }
    }
    TRY(drain_begin(self->client, then_stop, &self->reply, &self->error));
    self->answered_later = true;
    return CKPTD_OK;
}

static void hand_over_slot(request *self)
{
    const snapshot *memory = &self->handed;
    budget_grant(self->client->run, &(budget_request){.slot_bytes = memory->size_bytes,
                                                      .slots = 1,
                                                      .room_bytes = COUNT_LIMIT,
                                                      .held = true});
    session_inherit(self->client->run, memory);
    cJSON *slot = json_add_object(&self->reply, self->reply.root, "slot");
    json_add_count(&self->reply, slot, "step", (uint64_t)memory->step);
    json_add_count(&self->reply, slot, "table_offset", memory->table_offset);
    json_add_count(&self->reply, slot, "table_bytes", memory->table_bytes);
}

/* A self-started daemon has the hard limits of the job that started it, so it turns away a client
 * that can start a daemon with a higher one. If that daemon would be no worse for any job, this one
 * makes way for it. */
static ckptd_code check_limits(request *self)
{
    server *owner = self->client->owner;
    if (!owner->config->detach || json_find(self->message, "limits") == NULL) {
        return CKPTD_OK;
    }
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    const rlimit_set theirs = rlimit_read(&in, json_object(&in, self->message, "limits"));
    TRY(in.code);
    const char *flag = rlimit_find_lower(&owner->limits, &theirs);
    if (flag == NULL) {
        return CKPTD_OK;
    }
    if (rlimit_find_lower(&theirs, &owner->limits) == NULL) {
        server_drain(owner, "a job with higher limits starts the next daemon");
    }
    json_add_flag(&self->reply, self->reply.root, "limited", true);
    json_add_flag(&self->reply, self->reply.root, "draining", owner->draining);
    return error_set(&self->error, CKPTD_ERR_LIMIT,
                     "it was started by a job with a lower `ulimit -H %s`", flag);
}

static ckptd_code handle_open(request *self)
{
    ckptd_error *error = &self->error;
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    const uint64_t protocol = json_count(&in, self->message, "protocol");
    if (in.code == CKPTD_OK && protocol != PROTOCOL_VERSION) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "the client speaks protocol %" PRIu64
                         ", and this daemon (ckptd " CKPTD_VERSION ") speaks %d",
                         protocol, PROTOCOL_VERSION);
    }
    session_identity identity = {.path = json_text(&in, self->message, "path")};
    identity.key = json_find(self->message, "directory") == NULL
                       ? ""
                       : json_text(&in, self->message, "directory");
    const bool takes_slot = json_flag(&in, self->message, "takes_slot");
    identity.epoch = json_count(&in, self->message, "epoch");
    if (!token_parse(json_text(&in, self->message, "writer"), &identity.writer)) {
        json_reject(&in, "writer", "16 hexadecimal digits");
    }
    const uint64_t rank = json_count_or(&in, self->message, "rank", 0);
    const uint64_t ranks = json_count_or(&in, self->message, "ranks", 1);
    if (rank >= ranks || ranks > CKPTD_MAX_RANKS) {
        json_reject(&in, "rank", "below \"ranks\", which is at most 100000");
    }
    identity.rank = (uint32_t)rank;
    identity.ranks = (uint32_t)ranks;
    identity.highest_step = (int64_t)json_count_or(&in, self->message, "steps_below", 0) - 1;
    TRY(in.code);
    if (self->client->run != NULL) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "this connection has opened a run already");
    }
    if (self->client->is_watcher) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "a watcher cannot open a run");
    }
    if (self->client->is_monitor && self->client->owner->draining) {
        return error_set(error, CKPTD_ERR_DAEMON, "the daemon is stopping");
    }
    if (self->fds[1] < 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "two descriptors must come with it: the run's and its epoch's lock's");
    }
    TRY(check_limits(self));
    identity.folder_fd = keep_fd(self, 0);
    identity.live_fd = keep_fd(self, 1);
    if (session_attach(self->client, &identity, error) != CKPTD_OK) {
        log_line(LOG_LEVEL_ERROR, "%s: refused pid %d: %s", identity.path, self->client->pid,
                 error->message);
        return error_code(error);
    }
    self->client->is_monitor = false;
    status_identify(self->client->owner, &self->reply);
    json_add_flag(&self->reply, self->reply.root, "takes_reports", true);
    self->handed = snapshot_cache_take(self->client->owner, self->client->run->key);
    if (takes_slot && self->handed.fd >= 0 && self->client->output.size == 0) {
        hand_over_slot(self);
    } else {
        snapshot_cache_release(self->client->owner, &self->handed);
    }
    return CKPTD_OK;
}

static ckptd_code handle_reserve(request *self)
{
    run *asker = self->client->run;
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    const uint64_t slot_bytes = json_count(&in, self->message, "slot_bytes");
    const uint64_t slots = json_count(&in, self->message, "slots");
    const uint64_t room_bytes = json_count_or(&in, self->message, "room_bytes", COUNT_LIMIT);
    const uint64_t resident_bytes = json_count_or(&in, self->message, "resident_bytes", 0);
    const bool held = json_flag(&in, self->message, "held");
    if (slots < 1 || slots > MESSAGE_MAX_SLOTS) {
        json_reject(&in, "slots", "1, 2 or 3");
    }
    if (slot_bytes > MAX_SLOT_BYTES) {
        json_reject(&in, "slot_bytes", "at most 64 TiB");
    }
    json_add_flag(&self->reply, self->reply.root, "held", held);
    TRY(in.code);
    const uint64_t before_bytes = asker->slot_bytes;
    budget_grant(asker, &(budget_request){slot_bytes, slots, room_bytes, resident_bytes, held});
    if (before_bytes != 0 && before_bytes != asker->slot_bytes) {
        session_drop_slots(asker);
    }
    json_add_count(&self->reply, self->reply.root, "slot_bytes", asker->slot_bytes);
    json_add_count(&self->reply, self->reply.root, "slots", asker->slots);
    return CKPTD_OK;
}

static ckptd_code enqueue_save(request *self, bool has_slot)
{
    run *target = self->client->run;
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    const cJSON *meta = json_object(&in, self->message, "save");
    const uint64_t sequence = json_count(&in, meta, "sequence");
    json_add_count(&self->reply, self->reply.root, "sequence", sequence);
    recorder_counts(target, &in, self->message);
    save *work = NULL;
    if (in.code != CKPTD_OK ||
        (has_slot ? job_from_message(self->message, keep_fd(self, 0), &work, &self->error)
                  : job_from_await(self->message, &work, &self->error)) != CKPTD_OK ||
        session_enqueue(target, work, &self->error) != CKPTD_OK) {
        ckptd_error ignored;
        in = (json_in){CKPTD_ERR_PROTOCOL, &ignored, CKPTD_OK};
        const int64_t step = (int64_t)json_count(&in, meta, "step");
        recorder_refusal(target, sequence, in.code == CKPTD_OK ? step : -1, &self->error);
        session_note_refusal(target, sequence);
        return error_code(&self->error);
    }
    return CKPTD_OK;
}

static ckptd_code handle_save(request *self)
{
    return enqueue_save(self, true);
}

static ckptd_code handle_await(request *self)
{
    return enqueue_save(self, false);
}

static ckptd_code handle_remove(request *self)
{
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    json_add_count(&self->reply, self->reply.root, "sequence",
                   json_count(&in, self->message, "sequence"));
    TRY(in.code);
    save *work = NULL;
    TRY(job_from_removal(self->message, &work, &self->error));
    return session_enqueue(self->client->run, work, &self->error);
}

/* The save may have failed already, with the news still on its way. */
static ckptd_code handle_fill(request *self)
{
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    save *work = session_find(self->client->run, json_count(&in, self->message, "sequence"));
    const uint64_t filled_bytes = json_count(&in, self->message, "filled_bytes");
    const bool give_up = json_flag(&in, self->message, "give_up");
    const char *reason = json_find(self->message, "reason") == NULL
                             ? "no reason was given"
                             : json_text(&in, self->message, "reason");
    if (work != NULL && in.code == CKPTD_OK && give_up) {
        ckptd_error cause;
        error_format(&cause, CKPTD_ERR_INTERRUPTED, "the trainer gave it up: %s", reason);
        stream_window_break(&work->data, &cause);
    } else if (work != NULL && in.code == CKPTD_OK &&
               !stream_window_fill(&work->data, filled_bytes)) {
        json_reject(&in, "filled_bytes", "between the last one and data_bytes");
    }
    return in.code;
}

static ckptd_code handle_flush(request *self)
{
    session_flush(self->client->run);
    return CKPTD_OK;
}

static ckptd_code handle_report(request *self)
{
    return recorder_report(self->client->run, self->message, &self->error);
}

static ckptd_code handle_close(request *self)
{
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    const bool crashed = json_flag(&in, self->message, "crashed");
    TRY(in.code);
    self->client->run->said_goodbye = true;
    self->client->run->crashed = crashed;
    return CKPTD_OK;
}

typedef enum privilege { ANY_MONITOR, OWN_MONITOR, OWN_USER, OPEN_RUN } privilege;

typedef struct operation {
    const char *name;
    privilege needs;
    size_t fd_count;
    ckptd_code (*handle)(request *self);
} operation;

static const operation operations[] = {
    {"status", ANY_MONITOR, 0, handle_status},   {"open", OWN_USER, 2, handle_open},
    {"reserve", OPEN_RUN, 0, handle_reserve},    {"save", OPEN_RUN, 1, handle_save},
    {"await", OPEN_RUN, 0, handle_await},        {"fill", OPEN_RUN, 0, handle_fill},
    {"flush", OPEN_RUN, 0, handle_flush},        {"remove", OPEN_RUN, 0, handle_remove},
    {"close", OPEN_RUN, 0, handle_close},        {"report", OPEN_RUN, 0, handle_report},
    {"metrics", ANY_MONITOR, 0, handle_metrics}, {"watch", ANY_MONITOR, 0, handle_watch},
    {"drain", OWN_MONITOR, 0, handle_drain},
};

static ckptd_code perform(request *self, const operation *which)
{
    connection *client = self->client;
    self->understood = true;
    json_add_text(&self->reply, self->reply.root, "op", which->name);
    /* They are taken whatever follows, or a refused request's would go to the next one. */
    for (size_t i = 0; i < which->fd_count; i++) {
        self->fds[i] = inbox_take_fd(&client->input);
    }
    if (which->needs != ANY_MONITOR && !client->is_owner) {
        return error_set(&self->error, CKPTD_ERR_DENIED,
                         "another user may only monitor this daemon");
    }
    if (which->needs == OPEN_RUN && client->run == NULL) {
        return error_set(&self->error, CKPTD_ERR_PROTOCOL, "\"open\" must come before \"%s\"",
                         which->name);
    }
    client->is_monitor |= which->needs <= OWN_MONITOR && client->run == NULL;
    return which->handle(self);
}

static ckptd_code dispatch(request *self)
{
    json_in in = {CKPTD_ERR_PROTOCOL, &self->error, CKPTD_OK};
    const char *name = json_text(&in, self->message, "op");
    TRY(in.code);
    for (size_t i = 0; i < COUNT_OF(operations); i++) {
        if (strcmp(name, operations[i].name) == 0) {
            return perform(self, &operations[i]);
        }
    }
    return error_set(
        &self->error, CKPTD_ERR_UNSUPPORTED,
        "there is no op \"%.64s\"; try \"status\", \"metrics\", \"watch\" or \"drain\"", name);
}

/* "ok" is the first field of every reply, though it is known last. */
static json_out begin_reply(void)
{
    json_out reply = json_begin();
    json_add_flag(&reply, reply.root, "ok", true);
    return reply;
}

static void send_reply(connection *client, json_out *reply, const ckptd_error *failure)
{
    if (failure != NULL && !reply->failed) {
        reply->root->child->type = cJSON_False;
        message_add_error(reply, reply->root, "error", failure);
    }
    connection_send(client, reply);
}

void handlers_dispatch(connection *client, const char *line, size_t length)
{
    request self = {.client = client, .fds = {-1, -1}, .reply = begin_reply(), .handed.fd = -1};
    cJSON *message = NULL;
    ckptd_code code = json_parse(line, length, CKPTD_ERR_PROTOCOL, &message, &self.error);
    self.message = message;
    code = code == CKPTD_OK ? dispatch(&self) : error_prefix(&self.error, "malformed message");
    if (self.handed.fd >= 0) {
        connection_send_fd(client, &self.reply, self.handed.fd);
        snapshot_cache_release(client->owner, &self.handed);
    } else if (!self.answered_later) {
        send_reply(client, &self.reply, code == CKPTD_OK ? NULL : &self.error);
    }
    /* Descriptors pair with messages by order alone, and saves must keep theirs. So nothing may
     * follow a message that was not understood and may have been one. */
    if (!self.understood && (client->input.fd_count > 0 || code == CKPTD_ERR_NO_MEMORY)) {
        connection_drop_input(client);
    }
    cJSON_Delete(message);
    for (size_t i = 0; i < COUNT_OF(self.fds); i++) {
        forkguard_close(&self.fds[i]);
    }
}

void handlers_refuse(connection *client, const ckptd_error *error)
{
    json_out reply = begin_reply();
    send_reply(client, &reply, error);
}
