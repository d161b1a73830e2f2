/* What a training job does, in steps that must succeed. A step's state has that step as its seed.
 */
#ifndef CKPTD_TESTS_SUPPORT_C_JOB_H
#define CKPTD_TESTS_SUPPORT_C_JOB_H

#include "tests/support/c/fixture.h"
#include "tests/support/c/state.h"

/* The defaults, with warnings going to fixture_warnings. */
ckptd_options job_options(void);

/* `options` may be NULL, for job_options(). */
ckptd *job_open(const char *path, const ckptd_options *options);
void job_close(ckptd *handle);
ckptd_stats job_stats(ckptd *handle);

/* Fills the state and saves it. job_commit also waits until it is durable. */
ckptd_ticket job_save(ckptd *handle, const test_state *state, int64_t step);
void job_commit(ckptd *handle, const test_state *state, int64_t step);

/* job_save with options, of which it sets struct_size. */
ckptd_ticket job_save_with(ckptd *handle, const test_state *state, int64_t step,
                           ckptd_save_options options);
ckptd_ticket job_save_in_memory(ckptd *handle, const test_state *state, int64_t step);

/* Waits until all is durable, but for a save that is to stay in memory. */
void job_wait(ckptd *handle);

/* Overwrites the state, restores the latest checkpoint, and checks its step and every byte. If a
 * slot served the restore, the checkpoint is also read from the disk. */
void job_expect_latest(ckptd *handle, const test_state *state, int64_t step);

/* Lists the run and compares its steps, oldest first, with such as "10 20 30". */
void job_expect_steps(const char *path, const char *steps);

/* job_expect_steps, and that each of them verifies and holds its step's bytes. */
void job_expect_run(const char *path, const test_state *state, const char *steps);

/* Opens a reader on the latest checkpoint and verifies it. */
ckptd_code job_verify(const char *path);

#define MUST_HOLD(text, words) \
    cr_assert_not_null(strstr(text, words), "'%s' is not in: %s", words, text)

#endif
