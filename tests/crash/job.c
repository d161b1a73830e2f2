#include "tests/crash/job.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/error.h"
#include "common/util/size.h"

enum {
    TENSORS = 5,
    FROZEN_TENSORS = 2,
    GROWING = 2,
    SMALL_BYTES = 4096,
    LARGE_BYTES = 10 << 20,
    SIDE_BYTES = 32
};

/* The masks give the codec floats, noise, runs and zeros, and no NaN. The first two tensors are the
 * same at every step and fill a pack, which the second save copies and later ones link. */
static const struct {
    const char *name;
    ckptd_dtype dtype;
    uint64_t size_bytes;
    uint64_t mask;
} kinds[TENSORS] = {
    {"model/weight", CKPTD_FLOAT32, 2048, 0x81ffffff81ffffff},
    {"rng", CKPTD_UINT8, 64, UINT64_MAX},
    {"model/embedding", CKPTD_BFLOAT16, 512, 0x81ff81ff81ff81ff},
    {"counts", CKPTD_INT64, 256, 0x3},
    {"bias", CKPTD_FLOAT32, 256, 0},
};

typedef struct state {
    ckptd_tensor tensors[TENSORS];
    uint64_t shapes[TENSORS];
    uint64_t offsets[TENSORS];
    uint64_t extents[TENSORS];
    char side[SIDE_BYTES];
    size_t size_bytes;
    uint64_t words[(SMALL_BYTES + LARGE_BYTES) / sizeof(uint64_t)];
} state;

/* Static, so that the test's own allocations are not among those that fail. */
static state expected;
static state found;
static unsigned warnings;

bool job_is_large(int64_t step)
{
    return step % 10 == 9;
}

static void make_state(state *made, int64_t step, uint64_t seed)
{
    uint64_t *next = made->words;
    for (size_t i = 0; i < TENSORS; i++) {
        const uint64_t size_bytes =
            i == GROWING && job_is_large(step) ? LARGE_BYTES : kinds[i].size_bytes;
        made->shapes[i] = size_bytes / ckptd_dtype_size(kinds[i].dtype);
        made->tensors[i] = (ckptd_tensor){.struct_size = sizeof(ckptd_tensor),
                                          .name = kinds[i].name,
                                          .dtype = kinds[i].dtype,
                                          .ndim = 1,
                                          .shape = &made->shapes[i],
                                          .data = next,
                                          .size_bytes = size_bytes};
        uint64_t same_seed = 1;
        uint64_t *source = i < FROZEN_TENSORS ? &same_seed : &seed;
        for (uint64_t done = 0; done < size_bytes; done += sizeof *next) {
            *next++ = seed == 0 ? UINT64_MAX : random_next(source) & kinds[i].mask;
        }
    }
    made->size_bytes = (size_t)(next - made->words) * sizeof *next;
    snprintf(made->side, sizeof made->side, "{\"seed\": %20" PRIu64 "}\n", seed);
}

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
    make_state(&expected, step, (uint64_t)step);
    if ((flags & (JOB_RANK_0 | JOB_RANK_1)) != 0) {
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
    make_state(&found, step, 0);
    TRY(ckptd_reader_read(reader, found.tensors, TENSORS, error));
    const ckptd_file *side_file = ckptd_reader_file(reader, 0);
    const bool has_side = side_file != NULL && side_file->size_bytes == SIDE_BYTES;
    if (has_side) {
        TRY(ckptd_reader_read_file(reader, JOB_SIDE_NAME, found.side, error));
    }
    make_state(&expected, step, (uint64_t)step);
    if (!has_side || memcmp(found.side, expected.side, SIDE_BYTES) != 0 ||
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
