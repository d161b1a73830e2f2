#include "daemon/run.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/budget.h"
#include "daemon/log.h"
#include "proto/base/clock.h"
#include "proto/base/forkguard.h"
#include "proto/base/text.h"

/* On the run's thread. */
static void do_activity(pool_task *task, unsigned worker)
{
    (void)worker;
    run *self = CONTAINER_OF(task, run, task);
    if (self->activity == RUN_SAVING) {
        disk_save(&self->storage, TAILQ_FIRST(&self->queue));
    } else if (self->activity == RUN_TIDYING) {
        if (self->dropping) {
            disk_drop_slots(&self->storage);
        }
        self->tidy_failure.code = disk_tidy(&self->storage, &self->tidy_failure);
    } else {
        disk_close(&self->storage);
    }
    atomic_store(&self->task_finished, true);
    uv_async_send(&self->task_done);
}

static void advance(run *self)
{
    if (self->activity != RUN_IDLE) {
        return;
    }
    if (self->tidy_wanted || self->drop_wanted) {
        self->activity = RUN_TIDYING;
        self->dropping = self->drop_wanted;
        self->tidy_wanted = self->drop_wanted = false;
    } else if (self->queued > 0) {
        self->activity = RUN_SAVING;
        self->reported_bytes = 0;
        save *next = TAILQ_FIRST(&self->queue);
        next->slot_outgrown = next->slot.size_bytes < self->slot_bytes;
    } else if (self->finishing) {
        self->activity = RUN_ENDING;
        budget_release(self);
    } else {
        return;
    }
    pool_submit(self->thread, &self->task);
}

static json_out begin_event(const char *name)
{
    json_out event = json_begin();
    json_add_text(&event, event.root, "event", name);
    return event;
}

static void warn(run *self, const ckptd_error *warning)
{
    if (warning->code == CKPTD_OK) {
        return;
    }
    log_line(LOG_LEVEL_WARNING, "%s", warning->message);
    if (self->client != NULL) {
        json_out event = begin_event("warning");
        json_add_text(&event, event.root, "message", warning->message);
        connection_send(self->client, &event);
    }
}

static void send_outcome(connection *client, const save *work)
{
    const bool durable = work->failure.code == CKPTD_OK;
    json_out event = begin_event(durable ? "durable" : "failed");
    json_add_count(&event, event.root, "sequence", work->meta.sequence);
    json_add_count(&event, event.root, "step", (uint64_t)work->meta.step);
    if (durable) {
        json_add_text(&event, event.root, "checkpoint", catalog_name(work->result.item).text);
        json_add_count(&event, event.root, "raw_bytes", work->result.totals.raw_bytes);
        json_add_count(&event, event.root, "stored_bytes", work->result.totals.stored_bytes);
    } else {
        message_add_error(&event, event.root, "error", &work->failure);
    }
    connection_send(client, &event);
}

static void finish_save(run *self)
{
    save *work = TAILQ_FIRST(&self->queue);
    TAILQ_REMOVE(&self->queue, work, link);
    self->queued--;
    warn(self, &work->warning);
    if (self->client != NULL) {
        send_outcome(self->client, work);
    }
    if (work->failure.code == CKPTD_OK) {
        self->saves_durable += !work->repeated;
        self->last_durable_step = work->repeated ? self->last_durable_step : work->meta.step;
        self->tidy_wanted = true;
        log_line(LOG_LEVEL_INFO, "%s/%s is durable: %s stored of %s in %" PRIu64 " ms",
                 self->storage.run.path, catalog_name(work->result.item).text,
                 text_size(work->result.totals.stored_bytes).text,
                 text_size(work->result.totals.raw_bytes).text, clock_ms() - work->received_ms);
    } else {
        self->saves_failed += !work->repeated;
        self->last_error = work->failure;
        log_line(LOG_LEVEL_ERROR, "%s: %s", self->storage.run.path, work->failure.message);
    }
    save_free(work);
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
    log_line(LOG_LEVEL_INFO, "%s: epoch %" PRIu64 " has ended", self->storage.run.path,
             self->storage.epoch_number);
    if (self->client != NULL) {
        connection_close(self->client);
    }
    pool_free(self->thread);
    TAILQ_REMOVE(&self->owner->runs, self, link);
    self->owner->run_count--;
    self->owner->idle_since_ms = clock_ms();
    uv_close((uv_handle_t *)&self->task_done, on_closed);
}

static void on_task_done(uv_async_t *handle)
{
    run *self = handle->data;
    if (!atomic_exchange(&self->task_finished, false)) {
        return;
    }
    assert(self->activity != RUN_IDLE);
    if (self->activity == RUN_ENDING) {
        destroy(self);
        return;
    }
    if (self->activity == RUN_SAVING) {
        finish_save(self);
    } else {
        warn(self, &self->tidy_failure);
    }
    self->activity = RUN_IDLE;
    advance(self);
}

static ckptd_code create(server *owner, run_identity *identity, run **made, ckptd_error *error)
{
    if (owner->run_count == SERVER_MAX_RUNS) {
        return error_set(error, CKPTD_ERR_LIMIT, "the daemon is at its limit of %d open runs",
                         SERVER_MAX_RUNS);
    }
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
    self->last_staged_step = self->last_durable_step = -1;
    TAILQ_INIT(&self->queue);

    disk *storage = &self->storage;
    storage->shared = &owner->shared;
    folder_adopt(identity->folder_fd, identity->path, &storage->run);
    storage->live_fd = identity->live_fd;
    identity->folder_fd = identity->live_fd = -1;
    storage->epoch_number = identity->epoch;
    storage->writer = identity->writer;
    storage->rank = identity->rank;
    storage->epoch.fd = -1;

    TAILQ_INSERT_TAIL(&owner->runs, self, link);
    owner->run_count++;
    *made = self;
    return CKPTD_OK;
}

static run *find(server *owner, const run_identity *identity)
{
    run *each = NULL;
    TAILQ_FOREACH (each, &owner->runs, link) {
        const disk *storage = &each->storage;
        if (each->activity != RUN_ENDING && storage->epoch_number == identity->epoch &&
            storage->rank == identity->rank &&
            strcmp(storage->writer.text, identity->writer.text) == 0) {
            return each;
        }
    }
    return NULL;
}

ckptd_code run_attach(connection *client, run_identity *identity, ckptd_error *error)
{
    run *self = find(client->owner, identity);
    const ckptd_code code = self != NULL ? CKPTD_OK : create(client->owner, identity, &self, error);
    forkguard_close(&identity->folder_fd);
    forkguard_close(&identity->live_fd);
    TRY(code);
    if (self->client != NULL) {
        self->client->run = NULL;
        connection_close(self->client);
    }
    self->client = client;
    self->pid = client->pid;
    self->finishing = false;
    client->run = self;
    log_line(LOG_LEVEL_INFO, "%s: epoch %" PRIu64 " opened by pid %d", self->storage.run.path,
             identity->epoch, client->pid);
    return CKPTD_OK;
}

static bool is_queued(const run *self, uint64_t sequence)
{
    const save *each = NULL;
    TAILQ_FOREACH (each, &self->queue, link) {
        if (each->meta.sequence == sequence) {
            return true;
        }
    }
    return false;
}

static ckptd_code check_save(const run *self, const save *work, ckptd_error *error)
{
    if (work->meta.epoch != self->storage.epoch_number ||
        strcmp(work->meta.writer.text, self->storage.writer.text) != 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the save's epoch and writer are not those that opened the run");
    }
    return self->queued < RUN_MAX_QUEUED
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_LIMIT, "%d saves are queued already", RUN_MAX_QUEUED);
}

ckptd_code run_enqueue(run *self, save *work, ckptd_error *error)
{
    const ckptd_code code = check_save(self, work, error);
    if (code != CKPTD_OK || is_queued(self, work->meta.sequence)) {
        save_free(work);
        return code;
    }
    work->repeated = work->meta.sequence <= self->highest_sequence;
    if (!work->repeated) {
        self->highest_sequence = work->meta.sequence;
        self->last_staged_step = work->meta.step;
    }
    TAILQ_INSERT_TAIL(&self->queue, work, link);
    self->queued++;
    advance(self);
    return CKPTD_OK;
}

void run_drop_slots(run *self)
{
    self->drop_wanted = true;
    advance(self);
}

void run_finish(run *self)
{
    self->finishing = true;
    advance(self);
}

void run_detach(run *self)
{
    self->client->run = NULL;
    self->client = NULL;
    run_finish(self);
}

void run_report_progress(run *self)
{
    if (self->activity != RUN_SAVING || self->client == NULL || self->client->output.size > 0) {
        return;
    }
    const save *work = TAILQ_FIRST(&self->queue);
    const uint64_t done_bytes = atomic_load(&work->done_bytes);
    if (done_bytes != self->reported_bytes) {
        self->reported_bytes = done_bytes;
        json_out event = begin_event("progress");
        json_add_count(&event, event.root, "sequence", work->meta.sequence);
        json_add_count(&event, event.root, "done_bytes", done_bytes);
        json_add_count(&event, event.root, "total_bytes", atomic_load(&work->total_bytes));
        connection_send(self->client, &event);
    }
}
