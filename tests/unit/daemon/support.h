/* What the tests of the daemon's parts share. */
#ifndef CKPTD_TESTS_UNIT_DAEMON_SUPPORT_H
#define CKPTD_TESTS_UNIT_DAEMON_SUPPORT_H

#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <uv.h>

#include "common/util/clock.h"
#include "daemon/memory/snapshot.h"
#include "daemon/session/job.h"

extern ckptd_error test_error;

/* `call` must pass &test_error. */
#define MUST(call) cr_assert_eq((call), CKPTD_OK, "%s: %s", #call, test_error.message)

/* Turns the loop until the condition holds. The limit only ends a test that would hang. */
#define RUN_UNTIL(loop, condition)                                         \
    for (int turns_ = 0; !(condition); turns_++) {                         \
        cr_assert_lt(turns_, 60000, "it never came true: %s", #condition); \
        uv_run((loop), UV_RUN_NOWAIT);                                     \
        clock_sleep_ms(1);                                                 \
    }

/* Lets the loop handle all that is ready now, and what that brings about. */
void run_ready(uv_loop_t *loop);

bool fd_is_open(int fd);

/* A held snapshot that claims this size, with a real descriptor. */
snapshot *example_snapshot(uint64_t size_bytes, pool *closer);

/* Makes a temporary run directory with epoch 1 in it, and sends the log nowhere. */
void example_run_begin(void);
void example_run_end(void);

/* Removes the epoch's folder, as the next job does, so that saves fail. */
void example_run_fence(void);

/* How many checkpoints are committed in it. */
size_t example_run_count(void);

/* The request that opens that epoch, and new descriptors to go with it. */
request_message example_open(int fds[2]);

/* A save of no tensors in that epoch, whose step is ten times its sequence. */
request_message example_save(uint64_t sequence);

/* A new slot for such a save. */
int example_slot(void);

/* A removal of step 10. */
request_message example_removal(uint64_t sequence, uint64_t needs_from);

job *example_job(request_message asked);

#define EXAMPLE_KEY "0:1:2"
#define EXAMPLE_SLOT_BYTES (16 * MIB)

#endif
