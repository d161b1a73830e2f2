#include "daemon/session/session.h"

#include <assert.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "daemon/ipc/client_events.h"
#include "daemon/memory/budget.h"
#include "daemon/monitor/recorder.h"
#include "daemon/os/log.h"

/* On the run's thread. */
static void do_activity(pool_task *task, unsigned worker)
{
    (void)worker;
    run *self = CONTAINER_OF(task, run, task);
    if (self->activity == SESSION_SAVING) {
        job_runner_save(&self->storage, TAILQ_FIRST(&self->queue));
    } else if (self->activity == SESSION_TIDYING) {
        if (self->dropping) {
            job_runner_drop_slots(&self->storage);
        }
        self->tidy_failure.code = job_runner_tidy(&self->storage, &self->tidy_failure);
    } else {
        job_runner_close(&self->storage, self->ends_for_good);
    }
    atomic_store(&self->task_finished, true);
    uv_async_send(&self->task_done);
}

static void advance(run *self)
{
    if (self->activity != SESSION_IDLE) {
        return;
    }
    if (self->tidy_wanted || self->drop_wanted) {
        self->activity = SESSION_TIDYING;
        self->dropping = self->drop_wanted;
        self->tidy_wanted = self->drop_wanted = false;
    } else if (self->queued > 0) {
        self->activity = SESSION_SAVING;
        self->reported_bytes = self->watched_bytes = 0;
        save *next = TAILQ_FIRST(&self->queue);
        next->started_ms = clock_ms();
        next->slot_outgrown = self->slots > 0 && next->slot.size_bytes != self->slot_bytes;
        next->cancelled = next->is_removal && self->highest_failed_sequence >= next->needs_from;
    } else if (self->finishing) {
        self->activity = SESSION_ENDING;
        self->ends_for_good = !self->owner->draining || self->said_goodbye;
        budget_release(self);
        /* Before the epoch's lock goes, since the next job asks as soon as it has. */
        if (self->said_goodbye) {
            snapshot_cache_release(self->owner, &self->last_written);
        } else {
            snapshot_cache_keep(self->owner, self->key, self->storage.run.path,
                                &self->last_written);
        }
    } else {
        return;
    }
    pool_submit(self->thread, &self->task);
}

/* What is held in memory gives way to a later save that is held too, or that is durable. */
static void supersede_held(run *self, uint64_t sequence)
{
    if (self->held != NULL && self->held->meta.sequence < sequence) {
        client_events_superseded(self, self->held);
        job_free(self->held);
        self->held = NULL;
        self->flush_wanted = false;
    }
}

static void finish_save(run *self)
{
    save *work = TAILQ_FIRST(&self->queue);
    TAILQ_REMOVE(&self->queue, work, link);
    self->queued--;
    self->tidy_wanted = true;
    recorder_outcome(self, work);
    if (!work->is_removal && work->failure.code != CKPTD_OK) {
        session_note_refusal(self, work->meta.sequence);
    }
    if (!work->is_removal && work->failure.code == CKPTD_OK) {
        supersede_held(self, work->meta.sequence);
    } else if (!work->is_removal && self->finishing && !self->said_goodbye) {
        lost_saves_keep(&self->owner->unheard, self->key, &work->failure);
    }
    client_events_outcome(self, work);

    snapshot memory = {work->slot.fd, work->slot.size_bytes, work->table_offset, work->table_bytes,
                       work->meta.step};
    work->slot.fd = -1;
    if (work->failure.code == CKPTD_OK && memory.fd >= 0 && !work->repeated &&
        work->data.ring_bytes == 0 && !work->slot_outgrown && !self->drop_wanted) {
        const snapshot older = self->last_written;
        self->last_written = memory;
        memory = older;
    }
    snapshot_cache_release(self->owner, &memory);
    job_free(work);
}

static void on_closed(uv_handle_t *handle)
{
    run *self = handle->data;
    server *owner = self->owner;
    free(self);
    server_review(owner);
}

static void destroy(run *self)
{
    if (self->client != NULL) {
        connection_close(self->client);
    }
    pool_free(self->thread);
    TAILQ_REMOVE(&self->owner->runs, self, link);
    self->owner->run_count--;
    recorder_ended(self);
    self->owner->idle_since_ms = clock_ms();
    uv_close((uv_handle_t *)&self->task_done, on_closed);
}

static void on_task_done(uv_async_t *handle)
{
    run *self = handle->data;
    if (!atomic_exchange(&self->task_finished, false)) {
        if (self->activity == SESSION_SAVING) {
            client_events_room(self, TAILQ_FIRST(&self->queue));
            client_events_released(self, TAILQ_FIRST(&self->queue));
        }
        return;
    }
    assert(self->activity != SESSION_IDLE);
    if (self->activity == SESSION_ENDING) {
        destroy(self);
        return;
    }
    if (self->activity == SESSION_SAVING) {
        finish_save(self);
        if (self->flush_wanted) {
            session_flush(self);
        }
    } else {
        client_events_warning(self, &self->tidy_failure);
    }
    self->activity = SESSION_IDLE;
    advance(self);
    monitor_review(self->owner);
}

static ckptd_code check_limits(const server *owner, pid_t pid, ckptd_error *error)
{
    size_t own_count = 0;
    const run *each = NULL;
    TAILQ_FOREACH (each, &owner->runs, link) {
        own_count += each->pid == pid;
    }
    /* Processes in other pid namespaces all look like 0. */
    if (pid != 0 && own_count >= SERVER_MAX_RUNS / SERVER_SHARES) {
        return error_set(error, CKPTD_ERR_LIMIT, "one process may have %d runs open",
                         SERVER_MAX_RUNS / SERVER_SHARES);
    }
    if (owner->run_count == SERVER_MAX_RUNS) {
        return error_set(error, CKPTD_ERR_LIMIT, "the daemon is at its limit of %d open runs",
                         SERVER_MAX_RUNS);
    }
    return CKPTD_OK;
}

static void adopt_storage(run *self, session_identity *identity)
{
    disk *storage = &self->storage;
    storage->shared = &self->owner->shared;
    folder_adopt(identity->folder_fd, identity->path, &storage->run);
    storage->live_fd = identity->live_fd;
    identity->folder_fd = identity->live_fd = -1;
    storage->epoch_number = identity->epoch;
    storage->writer = identity->writer;
    storage->rank = identity->rank;
    storage->ranks = identity->ranks;
    storage->highest_step = identity->highest_step;
    storage->epoch.fd = -1;
}

static ckptd_code create(const connection *client, session_identity *identity, run **made,
                         ckptd_error *error)
{
    server *owner = client->owner;
    TRY(check_limits(owner, client->pid, error));
    run *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return error_no_memory(error);
    }
    ckptd_code code = pool_create("ckptd-run", 1, false, &self->thread, error);
    const int status =
        code == CKPTD_OK ? uv_async_init(&owner->loop, &self->task_done, on_task_done) : 0;
    code = status < 0 ? error_errno(error, -status, "opening a run") : code;
    if (code != CKPTD_OK) {
        pool_free(self->thread);
        free(self);
        return code;
    }
    self->owner = owner;
    self->task.run = do_activity;
    self->task_done.data = self;
    self->last_written.fd = -1;
    snprintf(self->key, sizeof self->key, "%s", identity->key);
    TAILQ_INIT(&self->queue);
    adopt_storage(self, identity);
    self->facts = run_stats_open(&owner->monitoring.records, self->key, self->storage.run.path,
                                 identity->rank, identity->ranks);
    if (self->facts == NULL) {
        identity->folder_fd = self->storage.run.fd;
        identity->live_fd = self->storage.live_fd;
        pool_free(self->thread);
        uv_close((uv_handle_t *)&self->task_done, on_closed);
        return error_no_memory(error);
    }
    self->job = self->facts->job;
    TAILQ_INSERT_TAIL(&owner->runs, self, link);
    owner->run_count++;
    *made = self;
    return CKPTD_OK;
}

static run *find(server *owner, const session_identity *identity)
{
    run *each = NULL;
    TAILQ_FOREACH (each, &owner->runs, link) {
        const disk *storage = &each->storage;
        if (each->activity != SESSION_ENDING && storage->epoch_number == identity->epoch &&
            storage->rank == identity->rank &&
            strcmp(storage->writer.text, identity->writer.text) == 0) {
            return each;
        }
    }
    return NULL;
}

static void cut_feeds(run *self)
{
    ckptd_error cause;
    error_format(&cause, CKPTD_ERR_INTERRUPTED, "%s before the last window",
                 self->owner->draining ? "the daemon was told to stop" : "the trainer left");
    save *each = NULL;
    TAILQ_FOREACH (each, &self->queue, link) {
        each->feeder_gone = true;
        each->cut_off = stream_window_break(&each->data, &cause);
    }
}

static void mark_orphans(run *self, bool are_orphans)
{
    save *each = NULL;
    TAILQ_FOREACH (each, &self->queue, link) {
        atomic_store(&each->is_orphan, are_orphans);
    }
}

ckptd_code session_attach(connection *client, session_identity *identity, ckptd_error *error)
{
    run *self = find(client->owner, identity);
    const ckptd_code code = self != NULL ? CKPTD_OK : create(client, identity, &self, error);
    forkguard_close(&identity->folder_fd);
    forkguard_close(&identity->live_fd);
    TRY(code);
    if (self->client != NULL) {
        cut_feeds(self);
        self->client->run = NULL;
        connection_close(self->client);
    }
    self->client = client;
    self->pid = client->pid;
    self->finishing = false;
    mark_orphans(self, false);
    client->run = self;
    log_line(LOG_LEVEL_INFO, "%s: epoch %" PRIu64 " opened by pid %d", self->storage.run.path,
             identity->epoch, client->pid);
    recorder_opened(self);
    ckptd_error lost;
    lost_saves_take(&client->owner->unheard, self->key, &lost);
    client_events_warning(self, &lost);
    return CKPTD_OK;
}

save *session_find(const run *self, uint64_t sequence)
{
    save *each = NULL;
    TAILQ_FOREACH (each, &self->queue, link) {
        if (each->meta.sequence == sequence) {
            return each;
        }
    }
    return self->held != NULL && self->held->meta.sequence == sequence ? self->held : NULL;
}

const save *session_current_save(const run *self)
{
    const save *first = TAILQ_FIRST(&self->queue);
    return self->activity == SESSION_SAVING && !first->is_removal ? first : NULL;
}

static ckptd_code check_save(const run *self, const save *work, ckptd_error *error)
{
    if (!work->is_removal && (work->meta.epoch != self->storage.epoch_number ||
                              work->meta.ranks != self->storage.ranks ||
                              strcmp(work->meta.writer.text, self->storage.writer.text) != 0)) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the save's epoch, writer and ranks are not those that opened the run");
    }
    if (work->is_removal && self->storage.rank != 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "only rank 0 removes");
    }
    return self->queued < MESSAGE_MAX_QUEUED
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_LIMIT, "%d saves are queued already",
                           MESSAGE_MAX_QUEUED);
}

static void wake_loop(void *context)
{
    uv_async_send(context);
}

static void push(run *self, save *work)
{
    work->data.on_consumed = wake_loop;
    work->data.context = &self->task_done;
    TAILQ_INSERT_TAIL(&self->queue, work, link);
    self->queued++;
    client_events_room(self, work);
    advance(self);
}

ckptd_code session_enqueue(run *self, save *work, ckptd_error *error)
{
    const ckptd_code code = check_save(self, work, error);
    if (code != CKPTD_OK || session_find(self, work->meta.sequence) != NULL) {
        job_free(work);
        return code;
    }
    work->arrival = ++self->owner->monitoring.arrivals;
    work->repeated = work->meta.sequence <= self->highest_sequence;
    self->highest_sequence = size_max(self->highest_sequence, work->meta.sequence);
    if (work->repeated || work->is_removal) {
        push(self, work);
        return CKPTD_OK;
    }
    recorder_staged(self, work);
    if (work->memory_only) {
        supersede_held(self, work->meta.sequence);
        self->held = work;
    } else {
        push(self, work);
    }
    return CKPTD_OK;
}

void session_note_refusal(run *self, uint64_t sequence)
{
    self->highest_failed_sequence = size_max(self->highest_failed_sequence, sequence);
}

void session_flush(run *self)
{
    save *work = self->held;
    self->flush_wanted = work != NULL;
    /* Saves commit in order. If the later one succeeds, this one is not needed at all. */
    const save *each = NULL;
    TAILQ_FOREACH (each, &self->queue, link) {
        if (work != NULL && !each->is_removal && each->meta.sequence > work->meta.sequence) {
            return;
        }
    }
    if (work != NULL) {
        self->held = NULL;
        self->flush_wanted = false;
        work->received_ms = clock_ms();
        push(self, work);
    }
}

void session_inherit(run *self, const snapshot *memory)
{
    snapshot_cache_release(self->owner, &self->last_written);
    self->last_written = *memory;
    self->last_written.fd = fcntl(memory->fd, F_DUPFD_CLOEXEC, 0);
}

void session_drop_slots(run *self)
{
    snapshot_cache_release(self->owner, &self->last_written);
    self->drop_wanted = true;
    advance(self);
}

void session_finish(run *self)
{
    cut_feeds(self);
    session_flush(self);
    mark_orphans(self, !self->owner->draining);
    self->lost_trainer = self->finishing ? self->lost_trainer : !self->owner->draining;
    self->finishing = true;
    advance(self);
}

void session_detach(run *self)
{
    self->client->run = NULL;
    self->client = NULL;
    session_finish(self);
}
