/* A line is parsed, and its op decides how many descriptors it takes and who may ask. Then its
 * fields are decoded, its handler runs, and the reply is sent.
 *
 * When things go wrong:
 * - A request that fails gets its error as the reply, and the connection stays usable.
 * - A save that is refused, even for a malformed field, counts as a failed save of its run.
 * - Descriptors pair with messages by order alone. So a refused request still takes its own, and
 *   after a line that may have been a save but was not understood, no more input is taken. */
#include "daemon/ipc/handlers.h"

#include <assert.h>

#include "common/util/forkguard.h"
#include "daemon/monitor/metrics.h"
#include "daemon/monitor/status.h"
#include "daemon/os/log.h"
#include "daemon/session/session_table.h"

/* One request, from its line to its reply. */
typedef struct exchange {
    const handler_services *services;
    client *from;
    request_message request;
    arena memory;             /* what that points to */
    int fds[REQUEST_MAX_FDS]; /* a handler that keeps one sets it to -1 */

    reply_message reply;
    buffer reply_text;  /* what that points to */
    int reply_fd;       /* borrowed, to go with it; or -1 */
    bool reply_is_done; /* the handler has sent it, or left it to a drain */
} exchange;

static int take_fd(exchange *self, size_t index)
{
    const int fd = self->fds[index];
    self->fds[index] = -1;
    return fd;
}

static bool daemon_is_stopping(const exchange *self)
{
    return server_is_stopping(*self->services->view->state);
}

static ckptd_code handle_status(exchange *self, ckptd_error *error)
{
    (void)error;
    status_encode_reply(self->services->view, self->request.status.history, &self->reply_text);
    connection_send(&self->from->conn, &self->reply_text);
    self->reply_is_done = true;
    return CKPTD_OK;
}

static ckptd_code handle_metrics(exchange *self, ckptd_error *error)
{
    buffer *text = &self->reply_text;
    metrics_write(self->services->view, text);
    if (text->failed) {
        return error_no_memory(error);
    }
    if (text->size > MESSAGE_MAX_REPLY_BYTES / 2) {
        return error_set(error, CKPTD_ERR_LIMIT,
                         "the metrics are over 4 MiB, as the runs have such long paths; "
                         "--metrics-file has no such limit");
    }
    self->reply.metrics.text = text->data;
    return CKPTD_OK;
}

/* A trainer must never wait behind a drain, or be dropped as a watcher. */
static ckptd_code check_not_trainer(const client *from, ckptd_error *error)
{
    if (from->role == CLIENT_TRAINER) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "this connection has opened a run, so use another for that");
    }
    return CKPTD_OK;
}

static ckptd_code handle_watch(exchange *self, ckptd_error *error)
{
    TRY(check_not_trainer(self->from, error));
    self->reply.watch = (watch_reply){self->services->view->identity, daemon_is_stopping(self)};
    watch_subscribe(self->services->watchers, self->from);
    return CKPTD_OK;
}

static ckptd_code handle_drain(exchange *self, ckptd_error *error)
{
    TRY(check_not_trainer(self->from, error));
    /* A save call returns once its message is sent, which may be before that is read. Catching up
     * with a trainer may close its connection, but no other. */
    for (client *each = TAILQ_FIRST(&self->from->list->all), *next = NULL; each != NULL;
         each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->role == CLIENT_TRAINER) {
            connection_catch_up(&each->conn);
        }
    }
    TRY(drain_begin(self->services->drains, self->from, self->request.drain.stop, error));
    self->reply_is_done = true;
    return CKPTD_OK;
}

static ckptd_code check_may_open(const exchange *self, ckptd_error *error)
{
    const client_role role = self->from->role;
    if (role == CLIENT_TRAINER) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "this connection has opened a run already");
    }
    if (role == CLIENT_WATCHER) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "a watcher cannot open a run");
    }
    if (role == CLIENT_MONITOR && daemon_is_stopping(self)) {
        return error_set(error, CKPTD_ERR_DAEMON, "the daemon is stopping");
    }
    if (self->fds[1] < 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "two descriptors must come with it: the run's and its epoch's lock's");
    }
    return CKPTD_OK;
}

/* A self-started daemon has the hard limits of the job that started it, so it turns away a client
 * that can start a daemon with a higher one. If that daemon would be no worse for any job, this one
 * makes way for it. */
static ckptd_code check_limits(exchange *self, ckptd_error *error)
{
    const handler_services *services = self->services;
    const open_request *asked = &self->request.open;
    if (services->inherited_limits == NULL || !asked->has_limits) {
        return CKPTD_OK;
    }
    const char *flag = rlimit_find_lower(services->inherited_limits, &asked->limits);
    if (flag == NULL) {
        return CKPTD_OK;
    }
    if (rlimit_find_lower(&asked->limits, services->inherited_limits) == NULL) {
        services->stop(services->stop_context, "a job with higher limits starts the next daemon");
    }
    self->reply.open.limited = true;
    self->reply.open.draining = daemon_is_stopping(self);
    return error_set(error, CKPTD_ERR_LIMIT, "it was started by a job with a lower `ulimit -H %s`",
                     flag);
}

static ckptd_code create_session(exchange *self, session **created, ckptd_error *error)
{
    session_table *sessions = self->services->sessions;
    TRY(session_table_check_room(sessions, self->from->peer.pid, error));
    const int run_fd = take_fd(self, 0);
    const int live_fd = take_fd(self, 1);
    TRY(session_create(sessions, &self->request.open, run_fd, live_fd, created, error));
    if (recorder_add_session(self->services->recorded, *created, error) != CKPTD_OK) {
        session_discard(*created);
        return error_code(error);
    }
    return CKPTD_OK;
}

/* A descriptor can go only with the first byte of what is sent. */
static void hand_back_slot(exchange *self, session *opened)
{
    if (!self->request.open.takes_slot || connection_unsent_bytes(&self->from->conn) > 0) {
        session_decline_inheritance(opened);
        return;
    }
    const snapshot_slot *slot = session_inherit(opened);
    if (slot == NULL) {
        return;
    }
    open_reply *reply = &self->reply.open;
    reply->has_slot = true;
    reply->step = slot->step;
    reply->table_offset = slot->table_offset;
    reply->table_bytes = slot->table_bytes;
    self->reply_fd = slot->fd;
}

static ckptd_code handle_open(exchange *self, ckptd_error *error)
{
    TRY(check_may_open(self, error));
    TRY(check_limits(self, error));
    session *opened = session_table_find(self->services->sessions, &self->request.open);
    if (opened == NULL && create_session(self, &opened, error) != CKPTD_OK) {
        log_line(LOG_LEVEL_ERROR, "%s: refused pid %d: %s", self->request.open.path,
                 self->from->peer.pid, error->message);
        return error_code(error);
    }
    client_attach(self->from, opened);
    self->reply.open.daemon = self->services->view->identity;
    hand_back_slot(self, opened);
    return CKPTD_OK;
}

static ckptd_code handle_reserve(exchange *self, ckptd_error *error)
{
    (void)error;
    session *opened = self->from->opened;
    session_reserve(opened, &self->request.reserve);
    self->reply.reserve.slot_bytes = opened->reserved.slot_bytes;
    self->reply.reserve.slots = opened->reserved.slots;
    return CKPTD_OK;
}

static ckptd_code handle_job(exchange *self, ckptd_error *error)
{
    if (self->request.op == REQUEST_SAVE || self->request.op == REQUEST_FILE) {
        recorder_report(self->services->recorded, self->from->opened,
                        &(report_request){.busy_waits = self->request.save.busy_waits});
    }
    job *created = NULL;
    TRY(job_create(&self->request, &self->memory, self->fds, &created, error));
    return session_enqueue(self->from->opened, created, error);
}

static ckptd_code handle_fill(exchange *self, ckptd_error *error)
{
    return session_fill(self->from->opened, &self->request.fill, error);
}

static ckptd_code handle_flush(exchange *self, ckptd_error *error)
{
    (void)error;
    session_flush(self->from->opened);
    return CKPTD_OK;
}

static ckptd_code handle_report(exchange *self, ckptd_error *error)
{
    (void)error;
    const session *opened = self->from->opened;
    const report_request *told = &self->request.report;
    recorder_report(self->services->recorded, opened, told);
    if (told->failure_count > 0) {
        log_line(LOG_LEVEL_ERROR, "%s: the trainer reports: %s", session_path(opened),
                 told->failure.message);
        watch_publish_failure(self->services->watchers, opened, told->failed_step, &told->failure,
                              true);
    }
    return CKPTD_OK;
}

static ckptd_code handle_close(exchange *self, ckptd_error *error)
{
    (void)error;
    session_note_close(self->from->opened, self->request.close.crashed);
    return CKPTD_OK;
}

/* Who may ask. */
typedef enum privilege { ANY_MONITOR, OWN_MONITOR, OWN_USER, OPEN_RUN } privilege;

static const struct {
    privilege needs;
    ckptd_code (*handle)(exchange *self, ckptd_error *error);
} operations[REQUEST_OP_COUNT] = {
    [REQUEST_OPEN] = {OWN_USER, handle_open},
    [REQUEST_RESERVE] = {OPEN_RUN, handle_reserve},
    [REQUEST_SAVE] = {OPEN_RUN, handle_job},
    [REQUEST_FILE] = {OPEN_RUN, handle_job},
    [REQUEST_COMMIT] = {OPEN_RUN, handle_job},
    [REQUEST_AWAIT] = {OPEN_RUN, handle_job},
    [REQUEST_FILL] = {OPEN_RUN, handle_fill},
    [REQUEST_FLUSH] = {OPEN_RUN, handle_flush},
    [REQUEST_REMOVE] = {OPEN_RUN, handle_job},
    [REQUEST_REPORT] = {OPEN_RUN, handle_report},
    [REQUEST_CLOSE] = {OPEN_RUN, handle_close},
    [REQUEST_STATUS] = {ANY_MONITOR, handle_status},
    [REQUEST_METRICS] = {ANY_MONITOR, handle_metrics},
    [REQUEST_WATCH] = {ANY_MONITOR, handle_watch},
    [REQUEST_DRAIN] = {OWN_MONITOR, handle_drain},
};

/* A new client that asks what a monitor would is one from then on. */
static ckptd_code authorize(client *from, request_op op, ckptd_error *error)
{
    const privilege needs = operations[op].needs;
    if (needs != ANY_MONITOR && !from->peer.is_owner) {
        return error_set(error, CKPTD_ERR_DENIED, "another user may only monitor this daemon");
    }
    if (needs == OPEN_RUN && from->role != CLIENT_TRAINER) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "\"open\" must come before \"%s\"",
                         request_op_name(op));
    }
    if ((needs == ANY_MONITOR || needs == OWN_MONITOR) && from->role == CLIENT_NEW) {
        client_set_role(from, CLIENT_MONITOR);
    }
    return CKPTD_OK;
}

/* NULL if the request has none. */
static const save_meta *meta_of(const request_message *request)
{
    if (request->op == REQUEST_SAVE || request->op == REQUEST_FILE ||
        request->op == REQUEST_COMMIT) {
        return &request->save.meta;
    }
    return request->op == REQUEST_AWAIT ? &request->await.meta : NULL;
}

/* The fields that a reply repeats whether or not the request succeeds. */
static void echo_fields(const request_message *request, reply_message *reply)
{
    const save_meta *meta = meta_of(request);
    reply->unread = false;
    if (meta != NULL) {
        reply->sequence = meta->sequence;
    } else if (request->op == REQUEST_REMOVE) {
        reply->sequence = request->remove.sequence;
    } else if (request->op == REQUEST_RESERVE) {
        reply->reserve.held = request->reserve.held;
    }
}

static void count_refused_save(const exchange *self, const save_meta *meta,
                               const ckptd_error *cause)
{
    session *opened = self->from->opened;
    log_line(LOG_LEVEL_ERROR, "%s: refused a save: %s", session_path(opened), cause->message);
    recorder_refusal(self->services->recorded, opened, meta->sequence, meta->step, cause);
    watch_publish_failure(self->services->watchers, opened, meta->step, cause, false);
    session_note_refusal(opened, meta->sequence);
}

/* Leaves reply.op as REQUEST_NONE if the op is not understood. */
static ckptd_code perform(exchange *self, const cJSON *json, ckptd_error *error)
{
    request_op op = REQUEST_NONE;
    TRY(request_decode_op(json, &op, error));
    self->reply.op = op;
    assert(request_fd_count(op) <= COUNT_OF(self->fds));
    for (size_t i = 0; i < request_fd_count(op); i++) {
        self->fds[i] = inbox_take_fd(&self->from->conn.input);
    }
    TRY(authorize(self->from, op, error));

    ckptd_code code = request_decode(json, op, &self->memory, &self->request, error);
    echo_fields(&self->request, &self->reply);
    if (code == CKPTD_OK) {
        code = operations[op].handle(self, error);
    }
    const save_meta *meta = meta_of(&self->request);
    if (code != CKPTD_OK && meta != NULL) {
        count_refused_save(self, meta, error);
    }
    return code;
}

static void send_reply(const exchange *self)
{
    if (self->reply_fd < 0) {
        client_send_reply(self->from, &self->reply);
        return;
    }
    buffer line = {0};
    reply_encode(&self->reply, &line);
    connection_send_with_fd(&self->from->conn, &line, self->reply_fd);
    buffer_free(&line);
}

void handlers_dispatch(const handler_services *services, client *from, const char *line,
                       size_t length)
{
    exchange self = {.services = services,
                     .from = from,
                     .fds = {-1, -1, -1},
                     .reply.unread = true,
                     .reply_fd = -1};
    ckptd_error *error = &self.reply.error;
    cJSON *json = NULL;
    if (json_parse(line, length, CKPTD_ERR_PROTOCOL, &json, error) != CKPTD_OK) {
        error_format_prefix(error, "malformed message");
    } else {
        error->code = perform(&self, json, error);
    }
    if (!self.reply_is_done) {
        send_reply(&self);
    }
    const bool may_have_had_fds =
        from->conn.input.fd_count > 0 || error->code == CKPTD_ERR_NO_MEMORY;
    if (self.reply.op == REQUEST_NONE && may_have_had_fds) {
        connection_drop_input(&from->conn);
        watch_leave(services->watchers, from);
    }

    for (size_t i = 0; i < COUNT_OF(self.fds); i++) {
        forkguard_close(&self.fds[i]);
    }
    buffer_free(&self.reply_text);
    arena_free(&self.memory);
    cJSON_Delete(json);
}
