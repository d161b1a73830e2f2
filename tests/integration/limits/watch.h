/* A daemon of the test's own, and what it or the test's process uses. */
#ifndef CKPTD_TESTS_INTEGRATION_LIMITS_WATCH_H
#define CKPTD_TESTS_INTEGRATION_LIMITS_WATCH_H

#include "common/util/size.h"
#include "tests/support/c/job.h"

/* A suite's .init and .fini: the fixture, with a daemon that keeps no slots for restarts. */
void watch_begin(void);
void watch_end(void);

extern pid_t watch_daemon;
extern test_state watch_small;

/* Puts a cap on the memory that a process gains and on its CPU time, until watch_uncap. Wall time
 * would measure the machine's load. Sanitizers keep freed memory, so there it has no cap. */
typedef struct watch_cap {
    pid_t pid;
    uint64_t most_bytes;
    uint64_t began_ms;
} watch_cap;

watch_cap watch_cap_on(pid_t pid, uint64_t more_bytes);
void watch_uncap(const watch_cap *cap);

/* That the daemon's resident memory, with the slots that it maps, was never above this. */
void watch_expect_peak(uint64_t most_bytes);

/* That another client can save, restore and ask for the status. */
void watch_expect_served(void);

/* That the daemon's descriptors and memory come back to what they were at the start. */
void watch_expect_recovery(void);

/* `count` times the letter. Freed by watch_end. */
char *watch_repeat(char letter, size_t count);

#endif
