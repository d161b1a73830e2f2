#include "tests/crash/job.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/error.h"
#include "common/util/size.h"
#include "tests/crash/state.h"
#include "tests/crash/stock_files.h"

static state found;
static unsigned warnings;

/* A full disk may cost a save that was never acknowledged its names, and recovery then says so. */
static void count_warning(void *user, const char *message)
{
    (void)user;
    warnings++;
    const bool lacks_names = strstr(message, "lacks one of its names") != NULL &&
                             shared->hits > 0 &&
                             (shared->planned.number == ENOSPC || shared->planned.number == EDQUOT);
    for (size_t step = 0; lacks_names && step < MAX_STEPS; step++) {
        promise *made = &shared->promised.steps[step];
        made->failed = made->durable == 0 ? made->tried : made->failed;
    }
}

unsigned job_warnings(void)
{
    return warnings;
}

/* A daemon that has no memory at all cannot even answer, and waiting for the timeout is slow. */
static int has_starved_daemon(void *user)
{
    (void)user;
    return shared->armed == SIDE_DAEMON && shared->planned.calls == CALL_MEMORY && shared->hits > 1;
}

static ckptd_options usual_options(uint64_t timeout_ms)
{
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.hooks.warn = count_warning;
    options.hooks.interrupted = has_starved_daemon;
    options.timeout_ms = timeout_ms;
    options.keep_last = JOB_KEEP_LAST;
    options.on_error = CKPTD_ERROR_WARN;
    return options;
}

ckptd_code job_open(const char *run, uint64_t timeout_ms, ckptd **handle, ckptd_error *error)
{
    const ckptd_options options = usual_options(timeout_ms);
    return ckptd_open(run, &options, handle, error);
}

ckptd_code job_open_files(ckptd **handle, ckptd_error *error)
{
    ckptd_options options = usual_options(JOB_TIMEOUT_MS);
    options.keep_last = 0;
    return ckptd_open_files("lone files", &options, handle, error);
}

ckptd_code job_open_ranks(const char *run, ckptd *handles[JOB_RANKS], ckptd_error *error)
{
    ckptd_options options = usual_options(JOB_TIMEOUT_MS);
    options.world_size = JOB_RANKS;
    TRY(ckptd_open(run, &options, &handles[0], error));
    char socket_path[PATH_MAX];
    snprintf(socket_path, sizeof socket_path, "%s1", getenv("CKPTD_SOCKET"));
    options.socket_path = socket_path;
    options.rank = 1;
    options.epoch = ckptd_epoch(handles[0]);
    return ckptd_open(run, &options, &handles[1], error);
}

/* Every other tensor is a replica, and the rank has half of each of the rest. */
static void take_share(state *own, uint32_t rank)
{
    for (size_t i = 0; i < TENSORS; i++) {
        ckptd_tensor *tensor = &own->tensors[i];
        if (i % 2 == 1) {
            tensor->replica = rank;
            tensor->replicas = JOB_RANKS;
            continue;
        }
        own->extents[i] = own->shapes[i] / JOB_RANKS;
        own->offsets[i] = own->extents[i] * rank;
        tensor->part = CKPTD_RANGE;
        tensor->part_offset = &own->offsets[i];
        tensor->part_extent = &own->extents[i];
        tensor->size_bytes /= JOB_RANKS;
        tensor->data = (char *)tensor->data + tensor->size_bytes * rank;
    }
}

ckptd_code job_save(ckptd *handle, int64_t step, unsigned flags, ckptd_ticket *ticket,
                    ckptd_error *error)
{
    static const char *const labels[] = {JOB_LABEL};
    state_make(&expected, step, (uint64_t)step);
    if ((flags & (JOB_RANK_0 | JOB_RANK_1)) != 0 && (flags & JOB_CAPTURED) == 0) {
        take_share(&expected, (flags & JOB_RANK_1) != 0);
    }
    const ckptd_file side_file = {JOB_SIDE_NAME, expected.side, SIDE_BYTES};
    ckptd_save_options options = CKPTD_SAVE_OPTIONS_INIT;
    options.files = &side_file;
    options.file_count = 1;
    options.labels = labels;
    options.label_count = (flags & JOB_BEST) != 0;
    options.memory_only = (flags & JOB_MEMORY_ONLY) != 0;
    options.name = (flags & JOB_NAMED) != 0 ? JOB_NAME : NULL;
    options.second_name = (flags & JOB_TWICE) != 0 ? JOB_SECOND_NAME : NULL;
    shared->promised.steps[step] = (promise){.tried = control_now(), .flags = flags};
    if ((flags & JOB_CAPTURED) != 0) {
        options.file_count = 0;
        return stock_files_capture(handle, step, flags, &options, ticket, error);
    }
    if ((flags & JOB_DEFERRED) == 0) {
        return ckptd_save(handle, step, expected.tensors, TENSORS, &options, ticket, error);
    }
    for (size_t i = 0; i < TENSORS; i += 2) {
        expected.tensors[i].flags = CKPTD_DEFERRED;
    }
    TRY(ckptd_save(handle, step, expected.tensors, TENSORS, &options, ticket, error));
    TRY(ckptd_fence(handle, error));
    memset(expected.words, 0, expected.size_bytes);
    return CKPTD_OK;
}

void job_note_durable(int64_t step)
{
    promise *made = &shared->promised.steps[step];
    made->durable = made->announced != 0 ? made->announced : control_now();
}

ckptd_code job_wait(ckptd *handle, int64_t step, ckptd_ticket ticket, ckptd_error *error)
{
    const ckptd_code code = ckptd_wait(handle, ticket, error);
    if (code != CKPTD_OK) {
        shared->promised.steps[step].failed = control_now();
    } else if (ckptd_save_state(handle, ticket) != CKPTD_SUPERSEDED) {
        job_note_durable(step);
    }
    return code;
}

static ckptd_code read_once(ckptd_reader *reader, int64_t step, ckptd_error *error)
{
    state_make(&found, step, 0);
    state_make(&expected, step, (uint64_t)step);
    const ckptd_kind kind = ckptd_reader_info(reader)->kind;
    if (kind == CKPTD_CAPTURED) {
        stock_files_name_as_captured(&found);
    }
    TRY(ckptd_reader_read(reader, found.tensors, TENSORS, error));
    const ckptd_file *side_file = ckptd_reader_file(reader, 0);
    if (side_file != NULL && side_file->size_bytes == SIDE_BYTES) {
        TRY(ckptd_reader_read_file(reader, JOB_SIDE_NAME, found.side, error));
    }
    if ((kind != CKPTD_LONE_FILE && memcmp(found.side, expected.side, SIDE_BYTES) != 0) ||
        memcmp(found.words, expected.words, expected.size_bytes) != 0) {
        complain("%s was read with wrong bytes", ckptd_reader_info(reader)->path);
        return error_set(error, CKPTD_ERR_MISMATCH, "wrong bytes");
    }
    return CKPTD_OK;
}

ckptd_code job_read(ckptd_reader *reader, int64_t *step, ckptd_error *error)
{
    for (;;) {
        *step = ckptd_reader_info(reader)->step;
        if (read_once(reader, *step, error) == CKPTD_OK) {
            return CKPTD_OK;
        }
        TRY(ckptd_reader_fall_back(reader, error));
    }
}

ckptd_code job_open_reader(const char *path, int64_t step, ckptd_reader **reader,
                           ckptd_error *error)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.hooks.warn = count_warning;
    options.threads = 1;
    options.step = step;
    options.has_step = step != 0;
    return ckptd_reader_open(path, &options, reader, error);
}

ckptd_code job_restore(ckptd *handle, int64_t *step, ckptd_error *error)
{
    ckptd_reader *reader = NULL;
    *step = 0;
    ckptd_code code = ckptd_restore_begin(handle, NULL, &reader, error);
    if (code != CKPTD_OK) {
        return code == CKPTD_ERR_EMPTY ? CKPTD_OK : code;
    }
    code = job_read(reader, step, error);
    if (code == CKPTD_OK) {
        ckptd_restore_end(handle, reader);
    }
    ckptd_reader_close(reader);
    return code;
}
