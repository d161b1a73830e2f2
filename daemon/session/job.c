#include "daemon/session/job.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/state_machine.h"

#define OUTCOMES (STATE_BIT(JOB_DONE) | STATE_BIT(JOB_FAILED))

static const state_row rows[] = {
    [JOB_NEW] = {"new", STATE_BIT(JOB_HELD) | STATE_BIT(JOB_QUEUED)},
    [JOB_HELD] = {"held",
                  STATE_BIT(JOB_FLUSH_PENDING) | STATE_BIT(JOB_QUEUED) | STATE_BIT(JOB_SUPERSEDED)},
    [JOB_FLUSH_PENDING] = {"flush pending", STATE_BIT(JOB_QUEUED) | STATE_BIT(JOB_SUPERSEDED)},
    [JOB_QUEUED] = {"queued",
                    STATE_BIT(JOB_RUNNING) | STATE_BIT(JOB_PART_STORED) | STATE_BIT(JOB_CANCELLED)},
    [JOB_RUNNING] = {"running", STATE_BIT(JOB_PART_STORED) | OUTCOMES},
    [JOB_PART_STORED] = {"part stored", OUTCOMES},
    [JOB_DONE] = {"done", 0},
    [JOB_FAILED] = {"failed", 0},
    [JOB_SUPERSEDED] = {"superseded", 0},
    [JOB_CANCELLED] = {"cancelled", 0},
};
static const state_machine life = {"job", rows, COUNT_OF(rows)};

static ckptd_code check_slot(job_request *request, ckptd_error *error)
{
    slot_map_file *slot = &request->slot;
    const save_request *save = &request->save;
    if (request->kind == JOB_FILE && request->folder_fds[1] < 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "three descriptors must come with a file");
    }
    if (slot->fd < 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "no slot's descriptor came with the message");
    }
    TRY(slot_map_check(slot, error));
    uint64_t resident_bytes = save->table_bytes;
    for (size_t i = 0; i < save->file_count; i++) {
        resident_bytes += save->files[i].size_bytes;
    }
    if (!size_fits(save->table_offset, resident_bytes, slot->size_bytes) || slot->size_bytes == 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the slot is too short: it has %" PRIu64 " bytes, and the %" PRIu64
                         " of the table and side files start at %" PRIu64,
                         slot->size_bytes, resident_bytes, save->table_offset);
    }
    return CKPTD_OK;
}

static void take_save(job *self, const save_request *save)
{
    self->request.save = *save;
    stream_window *window = &self->progress.window;
    if (save->ring_bytes == 0) {
        window->filled_bytes = window->data_bytes = save->table_offset;
    } else {
        window->ring_bytes = save->ring_bytes;
        window->data_bytes = save->data_bytes;
        self->stream = JOB_STREAM_OPEN;
    }
}

ckptd_code job_create(const request_message *asked, arena *memory, int fds[REQUEST_MAX_FDS],
                      job **created, ckptd_error *error)
{
    job *self = calloc(1, sizeof *self);
    if (self == NULL) {
        arena_free(memory);
        for (size_t i = 0; i < REQUEST_MAX_FDS; i++) {
            forkguard_close(&fds[i]);
        }
        return error_no_memory(error);
    }
    self->received_ms = clock_ms();
    stream_window_init(&self->progress.window);
    job_request *request = &self->request;
    request->slot.fd = fds[0];
    request->folder_fds[0] = fds[1];
    request->folder_fds[1] = fds[2];
    fds[0] = fds[1] = fds[2] = -1;
    request->memory = *memory;
    *memory = (arena){0};

    const bool has_slot = asked->op == REQUEST_SAVE || asked->op == REQUEST_FILE;
    if (has_slot) {
        request->kind = asked->op == REQUEST_SAVE ? JOB_SAVE : JOB_FILE;
        take_save(self, &asked->save);
    } else if (asked->op == REQUEST_COMMIT) {
        request->kind = JOB_COMMIT;
        request->save = asked->save;
    } else if (asked->op == REQUEST_AWAIT) {
        request->kind = JOB_AWAIT;
        request->save =
            (save_request){.meta = asked->await.meta, .timeout_ms = asked->await.timeout_ms};
    } else {
        assert(asked->op == REQUEST_REMOVE);
        request->kind = JOB_REMOVAL;
        request->removal = asked->remove;
    }
    request->sequence = job_is_save(self) ? request->save.meta.sequence : request->removal.sequence;
    if (has_slot && check_slot(request, error) != CKPTD_OK) {
        job_free(self);
        return error_code(error);
    }
    *created = self;
    return CKPTD_OK;
}

void job_free(job *self)
{
    assert(self->state == JOB_NEW || rows[self->state].next == 0);
    stream_window_destroy(&self->progress.window);
    forkguard_close(&self->request.slot.fd);
    forkguard_close(&self->request.folder_fds[0]);
    forkguard_close(&self->request.folder_fds[1]);
    arena_free(&self->request.memory);
    free(self);
}

void job_move(job *self, job_state to)
{
    STATE_MOVE(&life, self->state, to);
}

void job_end_stream(job *self, const ckptd_error *cause)
{
    if (self->stream == JOB_STREAM_OPEN) {
        const bool incomplete = stream_window_break(&self->progress.window, cause);
        self->stream = incomplete ? JOB_STREAM_CUT_OFF : JOB_STREAM_ENDED;
    }
}
