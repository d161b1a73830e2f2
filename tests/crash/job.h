/* A job whose every byte follows from its step, and which notes what it is promised. */
#ifndef CKPTD_TESTS_CRASH_JOB_H
#define CKPTD_TESTS_CRASH_JOB_H

#include "ckptd.h"
#include "tests/crash/state.h"

#define JOB_LABEL "best"
#define JOB_NAME "last"
#define JOB_SECOND_NAME "copy"
#define JOB_SIDE_NAME "seed.txt"

enum { JOB_KEEP_LAST = 2, JOB_TIMEOUT_MS = 30000, JOB_RANKS = 2 };

/* Flags of a save. With a rank, only its share of the state is saved. A deferred save is fenced
 * at once, and its tensors are then overwritten. */
enum {
    JOB_BEST = 1,
    JOB_MEMORY_ONLY = 2,
    JOB_RANK_0 = 4,
    JOB_RANK_1 = 8,
    JOB_DEFERRED = 16,
    JOB_NAMED = 32,
    JOB_TWICE = 64,
    JOB_CAPTURED = 128
};

/* Of this process so far. */
unsigned job_warnings(void);

ckptd_code job_open(const char *run, uint64_t timeout_ms, ckptd **handle, ckptd_error *error);

ckptd_code job_open_files(ckptd **handle, ckptd_error *error);

/* Each rank has a daemon of its own. */
ckptd_code job_open_ranks(const char *run, ckptd *handles[JOB_RANKS], ckptd_error *error);

/* Earlier saves' failures are left for job_wait. */
ckptd_code job_save(ckptd *handle, int64_t step, unsigned flags, ckptd_ticket *ticket,
                    ckptd_error *error);
ckptd_code job_wait(ckptd *handle, int64_t step, ckptd_ticket ticket, ckptd_error *error);

/* For a save that something other than job_wait has acknowledged. */
void job_note_durable(int64_t step);

/* Reads the whole checkpoint and its side file, falling back if the reader may. A wrong byte is a
 * complaint, and CKPTD_ERR_MISMATCH. */
ckptd_code job_read(ckptd_reader *reader, int64_t *step, ckptd_error *error);

/* Opens a reader on `path`, at `step` unless that is 0. */
ckptd_code job_open_reader(const char *path, int64_t step, ckptd_reader **reader,
                           ckptd_error *error);

/* The step is 0 if nothing was saved yet. */
ckptd_code job_restore(ckptd *handle, int64_t *step, ckptd_error *error);

#endif
