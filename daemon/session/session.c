/* A trainer attaches, reserves memory and sends jobs. Whenever the thread is idle, advance() gives
 * it the next task: the pruning and clean-up after the last job, else the next job, else, once the
 * trainer is done, closing the run. The thread wakes the loop when it has finished, and the loop
 * tells the observer the outcome.
 *
 * When things go wrong:
 * - A job that fails does not stop the later ones, except for removals that needed it.
 * - If the trainer dies, all that it had sent is still written, the held save too. Only a save that
 *   lacks windows fails. Failures are kept for the next job on the run, and so is the last slot.
 * - If it had only lost its connection, it attaches again, and sends again what it has not heard
 *   of. Once the session is releasing, that makes a new one.
 * - If the daemon stops, the same is written, but nothing is kept, and the other ranks are not told
 *   that this one has left. */
#include "daemon/session/session.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/state_machine.h"

enum { DAMAGE_POLL_MS = 2000 };

static const state_row state_rows[] = {
    [SESSION_NEW] = {"new", STATE_BIT(SESSION_ATTACHED) | STATE_BIT(SESSION_ENDED)},
    [SESSION_ATTACHED] = {"attached", STATE_BIT(SESSION_ATTACHED) | STATE_BIT(SESSION_FINISHING)},
    [SESSION_FINISHING] = {"finishing", STATE_BIT(SESSION_ATTACHED) | STATE_BIT(SESSION_RELEASING)},
    [SESSION_RELEASING] = {"releasing", STATE_BIT(SESSION_ENDED)},
    [SESSION_ENDED] = {"ended", 0},
};
static const state_machine life = {"session", state_rows, COUNT_OF(state_rows)};

static const state_row activity_rows[] = {
    [SESSION_IDLE] = {"idle", STATE_BIT(SESSION_RUNNING_JOB) | STATE_BIT(SESSION_PRUNING) |
                                  STATE_BIT(SESSION_CLEANING) | STATE_BIT(SESSION_CLOSING)},
    [SESSION_RUNNING_JOB] = {"running a job", STATE_BIT(SESSION_IDLE)},
    [SESSION_PRUNING] = {"pruning", STATE_BIT(SESSION_IDLE)},
    [SESSION_CLEANING] = {"cleaning", STATE_BIT(SESSION_IDLE)},
    [SESSION_CLOSING] = {"closing", 0},
};
static const state_machine activities = {"session's thread", activity_rows,
                                         COUNT_OF(activity_rows)};

static const session_services *services_of(const session *self)
{
    return &self->table->services;
}

bool session_daemon_is_stopping(const session *self)
{
    return server_is_stopping(*services_of(self)->server);
}

static bool trainer_said_close(const session *self)
{
    return self->ending == SESSION_ENDING_CLOSED || self->ending == SESSION_ENDING_CRASHED;
}

static void emit(const session *self, session_event_kind kind, const job *about)
{
    const session_services *services = services_of(self);
    services->observer(services->observer_context, &(session_event){kind, self, about, NULL});
}

/* Does nothing for CKPTD_OK. */
static void emit_warning(const session *self, const ckptd_error *warning)
{
    const session_services *services = services_of(self);
    if (warning->code != CKPTD_OK) {
        services->observer(services->observer_context,
                           &(session_event){SESSION_EVENT_WARNING, self, NULL, warning});
    }
}

static void emit_room(const session *self, const job *work)
{
    if (work->stream == JOB_STREAM_OPEN && !work->request.repeated) {
        emit(self, SESSION_EVENT_ROOM, work);
    }
}

/* `superseded` may be NULL. */
static void drop_superseded(const session *self, job *superseded)
{
    if (superseded != NULL) {
        emit(self, SESSION_EVENT_SUPERSEDED, superseded);
        job_free(superseded);
    }
}

/* The only function here that runs on the session's thread. */
static void run_task(pool_task *base, unsigned worker)
{
    (void)worker;
    session *self = CONTAINER_OF(base, session, task.base);
    session_task *task = &self->task;
    if (task->activity == SESSION_RUNNING_JOB) {
        job_runner_run(&self->runner, task->work);
    } else if (task->activity == SESSION_PRUNING) {
        task->failure.code = job_runner_prune(&self->runner, &task->failure);
    } else if (task->activity == SESSION_CLEANING) {
        if (task->cleanup == SESSION_CLEANUP_SLOTS) {
            job_runner_drop_slots(&self->runner);
        }
        task->failure.code = CKPTD_OK;
        if (task->cleanup >= SESSION_CLEANUP_TRASH) {
            task->failure.code = job_runner_empty_trash(&self->runner, &task->failure);
        }
        job_runner_count_damage(&self->runner, &task->damaged_count);
    } else {
        assert(task->activity == SESSION_CLOSING);
        job_runner_close(&self->runner, task->for_good);
    }
    atomic_store(&task->finished, true);
    uv_async_send(&self->wake);
}

/* This comes before the epoch's lock goes, since the next job asks as soon as it has. */
static void release_memory(session *self)
{
    const session_services *services = services_of(self);
    budget_release(services->memory, &self->reserved);
    if (trainer_said_close(self)) {
        snapshot_release(&self->last_saved);
    } else {
        snapshot_cache_put(services->cache, self->key, session_path(self), &self->last_saved,
                           clock_ms());
    }
}

static void advance(session *self)
{
    session_task *task = &self->task;
    if (task->activity != SESSION_IDLE) {
        return;
    }
    if (self->pruning_due) {
        STATE_MOVE(&activities, task->activity, SESSION_PRUNING);
        self->pruning_due = false;
    } else if (self->cleanup_due != SESSION_CLEANUP_NONE) {
        STATE_MOVE(&activities, task->activity, SESSION_CLEANING);
        task->cleanup = self->cleanup_due;
        self->cleanup_due = SESSION_CLEANUP_NONE;
        self->cleaned_ms = clock_ms();
    } else if (self->queue.count > 0) {
        STATE_MOVE(&activities, task->activity, SESSION_RUNNING_JOB);
        task->work = job_queue_start(&self->queue);
        job_request *request = &task->work->request;
        request->slot_outgrown =
            self->reserved.slots > 0 && request->slot.size_bytes != self->reserved.slot_bytes;
        emit(self, SESSION_EVENT_STARTED, task->work);
    } else if (self->state == SESSION_FINISHING) {
        assert(self->queue.held == NULL);
        STATE_MOVE(&life, self->state, SESSION_RELEASING);
        STATE_MOVE(&activities, task->activity, SESSION_CLOSING);
        task->for_good = !session_daemon_is_stopping(self) || trainer_said_close(self);
        release_memory(self);
    } else {
        return;
    }
    pool_submit(self->thread, &task->base);
}

/* Takes the slot from a job that is over. It is kept only if it holds the whole of a durable save,
 * and the trainer goes on using it. */
static void keep_slot(session *self, job *ended)
{
    job_request *request = &ended->request;
    if (request->kind == JOB_FILE) {
        snapshot_release(&self->last_saved); /* its slot may be the one that the file lay in */
    }
    if (request->kind != JOB_SAVE) {
        return;
    }
    const snapshot_slot slot = {request->slot.fd, request->slot.size_bytes,
                                request->save.table_offset, request->save.table_bytes,
                                job_step(ended)};
    request->slot.fd = -1;
    snapshot *taken = snapshot_create(&slot, services_of(self)->encoders->workers);
    if (ended->state == JOB_DONE && !request->repeated && ended->stream == JOB_STREAM_NONE &&
        !request->slot_outgrown && self->cleanup_due != SESSION_CLEANUP_SLOTS) {
        snapshot_release(&self->last_saved);
        self->last_saved = taken;
    } else {
        snapshot_release(&taken);
    }
}

static void finish_job(session *self)
{
    job *ended = job_queue_finish(&self->queue);
    assert(ended == self->task.work);
    self->task.work = NULL;
    self->pruning_due = ended->result.prunes;
    if (self->cleanup_due == SESSION_CLEANUP_NONE) {
        self->cleanup_due = SESSION_CLEANUP_TRASH;
    }
    emit(self, SESSION_EVENT_FINISHED, ended);
    const bool nobody_listens =
        self->ending == SESSION_ENDING_LOST || self->ending == SESSION_ENDING_DAEMON_STOP;
    if (job_counts_as_save(ended) && ended->state == JOB_DONE) {
        drop_superseded(self, job_queue_supersede(&self->queue, ended->request.sequence));
    } else if (job_counts_as_save(ended) && nobody_listens) {
        lost_saves_keep(&self->table->lost, self->key, &ended->result.failure);
    }
    emit_warning(self, &ended->result.warning);
    emit(self, SESSION_EVENT_SETTLED, ended);
    keep_slot(self, ended);
    job_free(ended);
    if (self->queue.held != NULL && self->queue.held->state == JOB_FLUSH_PENDING) {
        job_queue_flush(&self->queue);
    }
}

static void free_session(uv_handle_t *wake)
{
    free(wake->data);
}

/* The struct itself lasts until libuv has closed its handle. */
static void end(session *self)
{
    STATE_MOVE(&life, self->state, SESSION_ENDED);
    assert(self->queue.count == 0 && self->last_saved == NULL && self->reserved.slots == 0);
    pool_free(self->thread);
    TAILQ_REMOVE(&self->table->all, self, link);
    self->table->count--;
    uv_close((uv_handle_t *)&self->wake, free_session);
}

/* The thread woke the loop in the middle of a job. */
static void report_progress(const session *self, job *work)
{
    emit_room(self, work);
    if (work->state == JOB_RUNNING && atomic_load(&work->progress.part_stored)) {
        job_move(work, JOB_PART_STORED);
        emit(self, SESSION_EVENT_RELEASED, work);
    }
}

static void on_wake(uv_async_t *wake)
{
    session *self = wake->data;
    session_task *task = &self->task;
    if (!atomic_exchange(&task->finished, false)) {
        if (task->activity == SESSION_RUNNING_JOB) {
            report_progress(self, task->work);
        }
        return;
    }
    if (task->activity == SESSION_CLOSING) {
        end(self);
        emit(self, SESSION_EVENT_ENDED, NULL);
        return;
    }
    if (task->activity == SESSION_RUNNING_JOB) {
        finish_job(self);
    } else {
        emit_warning(self, &task->failure);
    }
    if (task->activity == SESSION_PRUNING) {
        emit(self, SESSION_EVENT_PRUNED, NULL);
    }
    if (task->damaged_count != self->damaged_count) {
        self->damaged_count = task->damaged_count;
        emit(self, SESSION_EVENT_DAMAGE, NULL);
    }
    STATE_MOVE(&activities, task->activity, SESSION_IDLE);
    advance(self);
}

ckptd_code session_create(session_table *sessions, const open_request *opened, int run_fd,
                          int live_fd, session **created, ckptd_error *error)
{
    session *self = calloc(1, sizeof *self);
    if (self == NULL) {
        error_format(error, CKPTD_ERR_NO_MEMORY, "out of memory");
        goto close_fds;
    }
    if (pool_create("ckptd-run", 1, false, &self->thread, error) != CKPTD_OK) {
        goto free_self;
    }
    const int status = uv_async_init(sessions->services.loop, &self->wake, on_wake);
    if (status < 0) {
        error_format_errno(error, -status, "opening a run");
        goto free_thread;
    }
    self->wake.data = self;
    self->table = sessions;
    self->cleaned_ms = clock_ms();
    self->task.base.run = run_task;
    snprintf(self->key, sizeof self->key, "%s", opened->directory);
    job_queue_init(&self->queue);
    job_runner_init(&self->runner, opened, run_fd, live_fd, sessions->services.encoders);
    TAILQ_INSERT_TAIL(&sessions->all, self, link);
    sessions->count++;
    *created = self;
    return CKPTD_OK;

free_thread:
    pool_free(self->thread);
free_self:
    free(self);
close_fds:
    forkguard_close(&run_fd);
    forkguard_close(&live_fd);
    return error_code(error);
}

void session_discard(session *self)
{
    assert(self->state == SESSION_NEW);
    job_runner_close(&self->runner, false);
    end(self);
}

/* The connection that sent the queued jobs sends no more. */
static void end_streams(session *self)
{
    ckptd_error cause;
    error_format(&cause, CKPTD_ERR_INTERRUPTED, "%s before the last window",
                 session_daemon_is_stopping(self) ? "the daemon was told to stop"
                                                  : "the trainer left");
    job *each = NULL;
    TAILQ_FOREACH (each, &self->queue.jobs, link) {
        job_end_stream(each, &cause);
    }
}

static void set_trainer_gone(session *self, bool gone)
{
    job *each = NULL;
    TAILQ_FOREACH (each, &self->queue.jobs, link) {
        atomic_store(&each->progress.trainer_gone, gone);
    }
}

void session_attach(session *self, pid_t pid)
{
    STATE_MOVE(&life, self->state, SESSION_ATTACHED);
    if (!trainer_said_close(self)) {
        self->ending = SESSION_ENDING_NONE;
    }
    self->pid = pid;
    end_streams(self);
    set_trainer_gone(self, false);
    emit(self, SESSION_EVENT_ATTACHED, NULL);
    ckptd_error lost;
    lost_saves_take(&self->table->lost, self->key, &lost);
    emit_warning(self, &lost);
}

const snapshot_slot *session_inherit(session *self)
{
    assert(self->state == SESSION_ATTACHED);
    const session_services *services = services_of(self);
    snapshot *inherited = snapshot_cache_take(services->cache, self->key);
    if (inherited == NULL) {
        return NULL;
    }
    budget_grant(services->memory, &self->reserved,
                 &(reserve_request){.slot_bytes = inherited->slot.size_bytes,
                                    .slots = 1,
                                    .held = true,
                                    .room_bytes = COUNT_LIMIT});
    snapshot_release(&self->last_saved);
    self->last_saved = inherited;
    return &inherited->slot;
}

void session_decline_inheritance(session *self)
{
    snapshot_cache_discard(services_of(self)->cache, self->key);
}

void session_reserve(session *self, const reserve_request *asked)
{
    assert(self->state == SESSION_ATTACHED);
    const uint64_t before_bytes = self->reserved.slot_bytes;
    budget_grant(services_of(self)->memory, &self->reserved, asked);
    /* The client replaces its slots, and the daemon must not keep the old ones alive. */
    if (before_bytes != 0 && before_bytes != self->reserved.slot_bytes) {
        snapshot_release(&self->last_saved);
        self->cleanup_due = SESSION_CLEANUP_SLOTS;
        advance(self);
    }
}

static ckptd_code check_job(const session *self, const job *added, ckptd_error *error)
{
    const writer_identity *id = &self->runner.id;
    const save_meta *meta = &added->request.save.meta;
    if (job_is_save(added) && (meta->epoch != id->epoch || meta->ranks != id->ranks ||
                               strcmp(meta->writer.text, id->writer.text) != 0)) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the save's epoch, writer and ranks are not those that opened the run");
    }
    if ((added->request.kind == JOB_FILE && !meta->is_capture) != self->runner.only_files) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "lone files, and nothing else, follow an opening with \"only_files\"");
    }
    if (!job_is_save(added) && id->rank != 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "only rank 0 removes");
    }
    if (self->queue.count >= MESSAGE_MAX_QUEUED) {
        return error_set(error, CKPTD_ERR_LIMIT, "%d saves are queued already", MESSAGE_MAX_QUEUED);
    }
    return CKPTD_OK;
}

static void wake_loop(void *wake)
{
    uv_async_send(wake);
}

ckptd_code session_enqueue(session *self, job *added, ckptd_error *error)
{
    assert(self->state == SESSION_ATTACHED);
    const ckptd_code code = check_job(self, added, error);
    if (code != CKPTD_OK || job_queue_find(&self->queue, added->request.sequence) != NULL) {
        job_free(added);
        return code;
    }
    added->arrival = ++self->table->arrivals;
    added->progress.window.on_consumed = wake_loop;
    added->progress.window.context = &self->wake;
    job *superseded = job_queue_add(&self->queue, added);
    if (job_counts_as_save(added) && !added->request.repeated) {
        emit(self, SESSION_EVENT_STAGED, added);
    }
    drop_superseded(self, superseded);
    emit_room(self, added);
    advance(self);
    return CKPTD_OK;
}

void session_note_refusal(session *self, uint64_t sequence)
{
    job_queue_note_failure(&self->queue, sequence);
}

ckptd_code session_fill(session *self, const fill_request *filled, ckptd_error *error)
{
    job *work = job_queue_find(&self->queue, filled->sequence);
    if (work == NULL) {
        return CKPTD_OK; /* it has failed, and the news is still on its way */
    }
    if (filled->give_up) {
        ckptd_error cause;
        error_format(&cause, CKPTD_ERR_INTERRUPTED, "the trainer gave it up: %s", filled->reason);
        stream_window_break(&work->progress.window, &cause);
    } else if (!stream_window_fill(&work->progress.window, filled->filled_bytes)) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "\"filled_bytes\" must be between the last one and data_bytes");
    }
    return CKPTD_OK;
}

void session_flush(session *self)
{
    if (job_queue_flush(&self->queue) != NULL) {
        advance(self);
    }
}

void session_note_close(session *self, bool crashed)
{
    assert(self->state == SESSION_ATTACHED);
    self->ending = crashed ? SESSION_ENDING_CRASHED : SESSION_ENDING_CLOSED;
}

void session_finish(session *self)
{
    const bool stopping = session_daemon_is_stopping(self);
    if (self->state == SESSION_ATTACHED) {
        STATE_MOVE(&life, self->state, SESSION_FINISHING);
    }
    if (self->ending == SESSION_ENDING_NONE) {
        self->ending = stopping ? SESSION_ENDING_DAEMON_STOP : SESSION_ENDING_LOST;
    }
    end_streams(self);
    job_queue_flush(&self->queue);
    set_trainer_gone(self, !stopping);
    advance(self);
}

static void look_for_damage(session *self)
{
    if (self->state == SESSION_ATTACHED && self->task.activity == SESSION_IDLE &&
        self->runner.id.rank == 0 && clock_ms() - self->cleaned_ms >= DAMAGE_POLL_MS) {
        self->cleanup_due = SESSION_CLEANUP_DAMAGE;
        advance(self);
    }
}

void session_poll_progress(session *self)
{
    job *work = self->task.work;
    if (work == NULL) {
        look_for_damage(self);
        return;
    }
    const uint64_t done_bytes = atomic_load(&work->progress.done_bytes);
    if (done_bytes != work->polled_bytes) {
        work->polled_bytes = done_bytes;
        emit(self, SESSION_EVENT_PROGRESS, work);
    }
}

const job *session_current_job(const session *self)
{
    return self->task.work;
}

const job *session_current_save(const session *self)
{
    const job *work = self->task.work;
    return work != NULL && job_is_save(work) ? work : NULL;
}
