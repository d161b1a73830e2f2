/* Nothing is queued for the socket. Whenever it has room, the next request is worked out from the
 * state, in this order: open; reserve; the ledger's next save, flush or fill; a report; close. The
 * daemon's events then settle the saves and release their slots.
 *
 * When something fails:
 * - The daemon goes. The ledger is rewound, so the same rules tell the next daemon everything. A
 *   save that has outlived several daemons is failed, and so is one whose windows are gone.
 * - No daemon can be had. All that waits for one fails. Such failures go into the trainer's report,
 *   since no daemon saw them.
 * - The daemon refuses a save. That save fails, and the others go on.
 * - It refuses anything else but a report, or sends nonsense. The connection ends.
 *
 * A save that was sent and fails without the daemon's event taints its slot, since that daemon may
 * still be reading it. */
#include "client/lib/session/daemon_sync.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "common/util/hooks.h"
#include "common/util/pages.h"
#include "proto/events.h"
#include "proto/replies.h"

/* A save that has outlived this many daemons is probably what kills them. */
enum { MAX_DAEMONS_LOST = 5 };

/* ---- Outcomes ---- */

/* Takes what the ledger returns for a save that needs its slot no more. */
static void release_slot(daemon_sync *self, slot *used)
{
    if (used != NULL) {
        slot_release(used);
    }
    sync_notify_progress(self->sync);
}

static ckptd_error failure_of(const pending_save *save, const ckptd_error *cause)
{
    ckptd_error failure = *cause;
    if (pending_save_is_removal(save)) {
        error_format_prefix(&failure, "a removal");
    } else {
        error_format_prefix(&failure, "saving %s", pending_save_describe(save).text);
    }
    return failure;
}

/* For one that no event will settle. */
static void fail(daemon_sync *self, pending_save *save, const ckptd_error *cause)
{
    if (save->slot != NULL && pending_save_was_sent(save)) {
        slot_taint(save->slot);
    }
    const ckptd_error failure = failure_of(save, cause);
    release_slot(self, ledger_fail(self->saves, save, &failure, save->intent == INTENT_CANCEL));
}

/* The same, for a failure that no daemon knows of. */
static void fail_and_report(daemon_sync *self, pending_save *save, const ckptd_error *cause)
{
    const ckptd_error failure = failure_of(save, cause);
    if (pending_save_counts(save)) {
        trainer_report_failure(self->report, save->sequence, save->step, &failure);
    }
    fail(self, save, cause);
}

/* ---- Requests ---- */

static void compose_open(daemon_sync *self, outgoing *message)
{
    const handle_config *config = self->sync->config;
    const epoch *own = &self->run->epoch;
    request_message request = {.op = REQUEST_OPEN,
                               .open = {.path = self->run->absolute_path,
                                        .directory = self->run->key,
                                        .epoch = own->number,
                                        .writer = own->writer,
                                        .makes_epoch = own->is_postponed,
                                        .only_files = self->run->only_files,
                                        .rank = config->rank,
                                        .ranks = config->ranks,
                                        .takes_slot = self->pool->memory.slot_bytes == 0}};
    if (config->ranks > 1) {
        request.open.steps_below = self->saves->steps_below;
    }
    if (connection_minds_limits(&self->conn)) {
        request.open.has_limits = true;
        request.open.limits = rlimit_of_process();
    }
    request_encode(&request, &message->bytes);
    message->fds[message->fd_count++] = self->run->folder.fd;
    message->fds[message->fd_count++] = own->live_fd < 0 ? self->run->folder.fd : own->live_fd;
    self->sent.open = true;
}

/* First has the daemon count the memory that this job holds, and then asks for more. False if
 * neither is due. */
static bool compose_reserve(daemon_sync *self, outgoing *message)
{
    const reservation *memory = &self->pool->memory;
    sent_state *sent = &self->sent;
    if (sent->reserve_number != 0) {
        return false;
    }
    request_message request = {.op = REQUEST_RESERVE};
    if (memory->slots > 0 &&
        (sent->counted.size_bytes != memory->slot_bytes || sent->counted.slots != memory->slots)) {
        sent->counted = (slot_request){.size_bytes = memory->slot_bytes, .slots = memory->slots};
        request.reserve = (reserve_request){
            .slot_bytes = memory->slot_bytes, .slots = memory->slots, .held = true};
    } else if (reservation_is_awaited(memory)) {
        sent->reserve_number = memory->requests;
        sent->reserve = memory->asked;
        request.reserve = (reserve_request){.slot_bytes = memory->asked.size_bytes,
                                            .slots = memory->asked.slots,
                                            .resident_bytes = memory->asked.resident_bytes,
                                            .room_bytes = slot_pool_room_bytes(self->pool)};
    } else {
        return false;
    }
    request_encode(&request, &message->bytes);
    return true;
}

static void compose_for_save(daemon_sync *self, pending_save *save, outgoing *message)
{
    if (!pending_save_is_with_daemon(save)) {
        const buffer *encoded = pending_save_message(save);
        buffer_append(&message->bytes, encoded->data, encoded->size);
        if (save->slot != NULL) {
            message->fds[message->fd_count++] = save->slot->fd;
        }
        if (save->file_path != NULL) {
            message->fds[message->fd_count++] = save->folder_fds[0];
            message->fds[message->fd_count++] = save->folder_fds[save->folder_fds[1] >= 0];
        }
        self->sent.outgoing_sequence = save->sequence;
        return;
    }
    if (save->intent == INTENT_FLUSH) {
        pending_save_change_intent(save, INTENT_FLUSH_SENT);
        request_encode(&(request_message){.op = REQUEST_FLUSH}, &message->bytes);
        return;
    }
    assert(stream_window_has_news(&save->window));
    stream_window_announce(&save->window);
    const request_message request = {.op = REQUEST_FILL,
                                     .fill = {.sequence = save->sequence,
                                              .filled_bytes = save->window.filled_bytes,
                                              .give_up = save->window.state == WINDOW_ABORT_SENT,
                                              .reason = save->fault.message}};
    request_encode(&request, &message->bytes);
}

static bool is_leaving(const daemon_sync *self)
{
    return self->conn.goal == CONNECTION_LEAVE;
}

/* One at a time, so that reports cannot fill the socket of a daemon that is not reading. */
static bool is_report_due(const daemon_sync *self)
{
    return self->report->has_news && connection_is_accepted(&self->conn) && !self->sent.close &&
           (!self->sent.awaits_report_reply || is_leaving(self));
}

static void compose(void *context, outgoing *message)
{
    daemon_sync *self = context;
    if (!self->sent.open) {
        compose_open(self, message);
        return;
    }
    if (compose_reserve(self, message)) {
        return;
    }
    pending_save *save = ledger_next_to_send(self->saves);
    if (save != NULL) {
        compose_for_save(self, save, message);
    } else if (is_report_due(self)) {
        request_message request = {.op = REQUEST_REPORT};
        trainer_report_take(self->report, &request.report);
        request_encode(&request, &message->bytes);
        self->sent.awaits_report_reply = true;
    } else if (is_leaving(self) && !self->sent.close) {
        const request_message request = {.op = REQUEST_CLOSE,
                                         .close = {.crashed = self->report->has_crashed}};
        request_encode(&request, &message->bytes);
        self->sent.close = true;
    }
}

static void on_sent(void *context)
{
    daemon_sync *self = context;
    pending_save *save = ledger_find(self->saves, self->sent.outgoing_sequence);
    self->sent.outgoing_sequence = 0;
    if (save != NULL) {
        pending_save_mark_sent(save);
        sync_notify(self->sync);
    }
}

/* ---- Replies and events ---- */

/* What the daemon says of any other save is ignored. */
static pending_save *find_with_daemon(const daemon_sync *self, uint64_t sequence)
{
    pending_save *save = ledger_find(self->saves, sequence);
    return save != NULL && pending_save_is_with_daemon(save) ? save : NULL;
}

static ckptd_code check_not_refused(const daemon_sync *self, const reply_message *reply,
                                    ckptd_error *error)
{
    if (reply->error.code == CKPTD_OK) {
        return CKPTD_OK;
    }
    *error = reply->error;
    return error_prefix(error, "the daemon on %s", connection_socket_path(&self->conn));
}

static ckptd_code take_open_reply(daemon_sync *self, const reply_message *reply, ckptd_error *error)
{
    const open_reply *answer = &reply->open;
    if (check_not_refused(self, reply, error) != CKPTD_OK) {
        if (answer->limited) {
            connection_note_limited(&self->conn, answer->draining);
        }
        if (error->code == CKPTD_ERR_UNSUPPORTED) {
            error_format_suffix(error,
                                "; restart that daemon from this job's release, or set "
                                "CKPTD_SOCKET to a private path so that the job starts its own");
        }
        return error_code(error);
    }
    connection_note_accepted(&self->conn, (int64_t)answer->daemon.pid,
                             strcmp(answer->daemon.kind, DAEMON_KIND_SELF_STARTED) == 0);
    const int fd = answer->has_slot ? connection_take_fd(&self->conn) : -1;
    if (fd >= 0) {
        const slot_contents contents = {.step = answer->step,
                                        .table_offset = answer->table_offset,
                                        .table_bytes = answer->table_bytes};
        slot_pool_inherit(self->pool, fd, &contents);
    }
    return CKPTD_OK;
}

static ckptd_code take_reserve_reply(daemon_sync *self, const reply_message *reply,
                                     ckptd_error *error)
{
    TRY(check_not_refused(self, reply, error));
    const reserve_reply *granted = &reply->reserve;
    if (granted->held) {
        return CKPTD_OK;
    }
    sent_state *sent = &self->sent;
    if (sent->reserve_number == 0 || granted->slots < 1 || granted->slots > sent->reserve.slots ||
        granted->slot_bytes == 0 || granted->slot_bytes > sent->reserve.size_bytes ||
        granted->slot_bytes % HUGE_PAGE_BYTES != 0) {
        json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
        json_reject(&in, "slots", "what was asked for, or less");
        return in.code;
    }
    sent->counted =
        (slot_request){.size_bytes = granted->slot_bytes, .slots = (unsigned)granted->slots};
    slot_pool_grant(self->pool, sent->reserve_number, granted->slot_bytes, sent->counted.slots);
    sent->reserve_number = 0;
    return CKPTD_OK;
}

static ckptd_code take_reply(daemon_sync *self, const cJSON *json, ckptd_error *error)
{
    reply_message reply;
    TRY(reply_decode(json, NULL, &reply, error));
    switch (reply.op) {
    case REQUEST_OPEN:
        return take_open_reply(self, &reply, error);
    case REQUEST_RESERVE:
        return take_reserve_reply(self, &reply, error);
    case REQUEST_SAVE:
    case REQUEST_FILE:
    case REQUEST_COMMIT:
    case REQUEST_AWAIT:
    case REQUEST_REMOVE: {
        pending_save *save = find_with_daemon(self, reply.sequence);
        if (save != NULL && reply.error.code != CKPTD_OK) {
            fail(self, save, &reply.error);
        }
        return CKPTD_OK;
    }
    case REQUEST_REPORT: /* even a refusal is no reason to disturb the saves */
        self->sent.awaits_report_reply = false;
        return CKPTD_OK;
    default:
        return check_not_refused(self, &reply, error);
    }
}

static void note_durable(daemon_sync *self, const pending_save *save, const durable_event *event)
{
    const handle_config *config = self->sync->config;
    if (save->is_captured_file) {
        return;
    }
    self->sent.pruning_after = event->prunes ? save->sequence : 0;
    self->last_raw_bytes = event->raw_bytes;
    self->last_stored_bytes = event->stored_bytes;
    if (event->nan_tensors > 0 && config->rank == 0 && !self->run->only_files &&
        sync_is_worth_warning(++self->nan_saves)) {
        sync_warn(self->sync,
                  "%s: step %" PRId64 " was saved with NaN in %" PRIu64 " of its tensors. The "
                  "newest checkpoint without NaN is never pruned; `ckptctl show` names the tensors",
                  config->run_path, save->step, event->nan_tensors);
    }
}

static ckptd_code take_event(daemon_sync *self, const cJSON *json, ckptd_error *error)
{
    event_message event;
    TRY(event_decode(json, &event, error));
    if (event.kind == EVENT_WARNING) {
        sync_warn(self->sync, "%s", event.warning.message);
        return CKPTD_OK;
    }
    if (event.kind == EVENT_PRUNED) {
        self->sent.pruning_after = 0;
        return CKPTD_OK;
    }
    pending_save *save = find_with_daemon(self, event.sequence);
    if (save == NULL) {
        return CKPTD_OK;
    }
    switch (event.kind) {
    case EVENT_ROOM:
        stream_window_consume(&save->window, event.room.consumed_bytes);
        break;
    case EVENT_RELEASED:
        if (save->state == PENDING_SENT && save->await_message.size > 0) {
            release_slot(self, pending_save_release(save));
        }
        break;
    case EVENT_DURABLE:
        note_durable(self, save, &event.durable);
        release_slot(self, ledger_succeed(self->saves, save));
        break;
    case EVENT_REMOVED:
        release_slot(self, ledger_succeed(self->saves, save));
        break;
    case EVENT_SUPERSEDED:
        if (pending_save_is_memory_only(save)) {
            release_slot(self, ledger_supersede(self->saves, save));
        }
        break;
    case EVENT_FAILED:
        release_slot(self,
                     ledger_fail(self->saves, save, &event.failed.error, event.failed.cancelled));
        break;
    default: /* any message counts as progress */
        break;
    }
    return CKPTD_OK;
}

static ckptd_code on_received(void *context, const char *line, size_t length, ckptd_error *error)
{
    daemon_sync *self = context;
    cJSON *json = NULL;
    if (json_parse(line, length, CKPTD_ERR_PROTOCOL, &json, error) != CKPTD_OK) {
        return error_prefix(error, "a message from %s", connection_socket_path(&self->conn));
    }
    const ckptd_code code =
        message_is_event(json) ? take_event(self, json, error) : take_reply(self, json, error);
    cJSON_Delete(json);
    if (code == CKPTD_OK) {
        sync_notify_progress(self->sync);
    }
    return code;
}

/* ---- Without a daemon ---- */

/* One that is part of the way out must be sent to its end, and is then the daemon's to fail. */
static pending_save *find_unsendable(const daemon_sync *self)
{
    pending_save *each = NULL;
    TAILQ_FOREACH (each, &self->saves->unsettled, link) {
        if (pending_save_is_unsendable(each) && each->sequence != self->sent.outgoing_sequence) {
            return each;
        }
    }
    return NULL;
}

static bool review(void *context)
{
    daemon_sync *self = context;
    for (pending_save *save = NULL; (save = find_unsendable(self)) != NULL;) {
        ckptd_error cause;
        if (pending_save_is_removal(save)) {
            error_format(&cause, CKPTD_ERR_INTERRUPTED, MESSAGE_CANCELLED);
        } else {
            error_format(&cause, CKPTD_ERR_DAEMON,
                         "no daemon has its windows, and the call is over");
        }
        fail_and_report(self, save, &cause);
    }
    return reservation_is_awaited(&self->pool->memory) || ledger_next_to_send(self->saves) != NULL;
}

static void on_lost(void *context)
{
    daemon_sync *self = context;
    pending_save *oldest = ledger_oldest(self->saves);
    const bool lost_work = oldest != NULL && pending_save_is_with_daemon(oldest) &&
                           connection_is_accepted(&self->conn);
    ledger_rewind(self->saves);
    self->sent = (sent_state){0};
    sync_notify(self->sync);
    if (!lost_work) {
        return;
    }

    ckptd_error cause;
    error_format(&cause, CKPTD_ERR_DAEMON, "the daemon (pid %" PRId64 ") went away",
                 self->conn.peer.pid);
    connection_point_to_log(&self->conn, &cause);
    /* One that only lay in the daemon's memory cannot have harmed it. */
    oldest->daemons_lost += oldest->intent != INTENT_KEEP;
    if (oldest->daemons_lost >= MAX_DAEMONS_LOST) {
        error_format_suffix(&cause, ", for the %dth time during it", MAX_DAEMONS_LOST);
        fail_and_report(self, oldest, &cause);
    } else if (!pending_save_is_removal(oldest)) {
        sync_warn(self->sync, "%s before %s was durable; sending it again", cause.message,
                  pending_save_describe(oldest).text);
    }
}

static void on_gave_up(void *context, const ckptd_error *cause)
{
    daemon_sync *self = context;
    slot_pool_refuse(self->pool, cause);
    for (pending_save *save = NULL; (save = ledger_next_to_send(self->saves)) != NULL;) {
        fail_and_report(self, save, cause);
    }
}

/* ---- For the other threads ---- */

void daemon_sync_init(daemon_sync *self, handle_sync *sync, const open_run *run, ledger *saves,
                      slot_pool *pool, trainer_report *report)
{
    static const connection_callbacks callbacks = {.review = review,
                                                   .compose = compose,
                                                   .sent = on_sent,
                                                   .received = on_received,
                                                   .lost = on_lost,
                                                   .gave_up = on_gave_up};
    *self = (daemon_sync){.sync = sync, .run = run, .saves = saves, .pool = pool, .report = report};
    connection_init(&self->conn, sync, &callbacks, self);
}

ckptd_code daemon_sync_locate(daemon_sync *self, const char *socket_path, const char *daemon_path,
                              ckptd_error *error)
{
    return connection_locate(&self->conn, socket_path, daemon_path, error);
}

ckptd_code daemon_sync_start(daemon_sync *self, ckptd_error *error)
{
    return connection_start(&self->conn, error);
}

void daemon_sync_stop(daemon_sync *self)
{
    connection_stop(&self->conn);
}

void daemon_sync_wake(daemon_sync *self)
{
    connection_wake(&self->conn);
}

ckptd_code daemon_sync_ensure(daemon_sync *self, uint64_t patience_ms, ckptd_error *error)
{
    return connection_ensure(&self->conn, patience_ms, error);
}

void daemon_sync_leave(daemon_sync *self, const ckptd_hooks *hooks)
{
    connection_leave(&self->conn, hooks);
}

void daemon_sync_submit(daemon_sync *self, pending_save *save, bool is_on_device, bool awaits_fence)
{
    ledger_accept(self->saves, save, is_on_device, awaits_fence);
    sync_notify_progress(self->sync);
    connection_wake(&self->conn);
}

void daemon_sync_advance(daemon_sync *self, pending_save *save)
{
    sync_notify_progress(self->sync);
    if (pending_save_is_copying(save)) {
        return;
    }
    assert(save->state == PENDING_READY);
    if (save->fault.code != CKPTD_OK) {
        slot_forget_contents(save->slot);
        fail_and_report(self, save, &save->fault);
    }
    connection_wake(&self->conn);
}

ckptd_code daemon_sync_await_sent(daemon_sync *self, uint64_t sequence, waiter *wait,
                                  ckptd_error *error)
{
    const uint64_t failures = self->conn.failures;
    const waiter since_call = waiter_begin(self->sync);
    bool has_warned = false;
    for (;;) {
        pending_save *save = ledger_find(self->saves, sequence);
        if (save == NULL || !pending_save_awaits_handover(save)) {
            return CKPTD_OK;
        }
        if (!has_warned && connection_is_half_closed(&self->conn) &&
            waiter_elapsed_ms(&since_call) >= HOOKS_POLL_MS) {
            sync_warn(self->sync,
                      "%s: the daemon is stopping, so this save waits until it has written the "
                      "earlier ones",
                      self->sync->config->run_path);
            self->report->totals.busy_waits++;
            has_warned = true;
        }
        if (self->conn.failures != failures) {
            sync_warn(self->sync, "%s; this process holds the save until there is a daemon again",
                      self->conn.problem.message);
            pending_save_await_daemon(save);
            return CKPTD_OK;
        }
        TRY(waiter_pause(wait, "the daemon to take the save", error));
    }
}

void daemon_sync_flush(daemon_sync *self, uint64_t last)
{
    if (ledger_flush(self->saves, last)) {
        connection_wake(&self->conn);
    }
}

void daemon_sync_offer_report(daemon_sync *self)
{
    if (is_report_due(self)) {
        connection_wake(&self->conn);
    }
}

void daemon_sync_explain(const daemon_sync *self, ckptd_error *error)
{
    const pending_save *copying = ledger_find_if(self->saves, pending_save_is_on_device);
    if (copying != NULL) {
        error_format_suffix(error, "; the device has not finished copying %s",
                            pending_save_describe(copying).text);
        return;
    }
    const pending_save *oldest = ledger_oldest(self->saves);
    if (oldest != NULL && !pending_save_is_removal(oldest)) {
        error_format_suffix(error, "; %s is not durable yet", pending_save_describe(oldest).text);
    }
    connection_explain(&self->conn, error);
}

void daemon_sync_fill_stats(const daemon_sync *self, ckptd_stats *stats)
{
    stats->daemon_pid = self->conn.peer.pid;
    stats->last_raw_bytes = self->last_raw_bytes;
    stats->last_stored_bytes = self->last_stored_bytes;
}
