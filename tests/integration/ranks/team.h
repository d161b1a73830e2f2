/* The ranks of one job as handles in the test's process, which write "run". Rank r talks to the
 * daemon on the socket "node<r modulo team_nodes>"; see odd_disk.c for that daemon's switches. */
#ifndef CKPTD_TESTS_INTEGRATION_RANKS_TEAM_H
#define CKPTD_TESTS_INTEGRATION_RANKS_TEAM_H

#include "tests/integration/ranks/parts.h"
#include "tests/support/c/job.h"

enum { TEAM_MAX_RANKS = 8 };

extern uint32_t team_nodes; /* 2 at first */
extern uint32_t team_size;
extern ckptd *team[TEAM_MAX_RANKS];
extern test_state team_parts[TEAM_MAX_RANKS];

#define TEAM_SUITE(name) \
    TestSuite(name, .init = team_begin, .fini = team_end, .timeout = TEST_LIMIT_S)
#define EACH_RANK(rank) for (uint32_t rank = 0; (rank) < team_size; (rank)++)

void team_begin(void);
void team_end(void);

/* Closes the team before it, and gives each rank the usual parts. `options` may be NULL. */
void team_open(uint32_t size, const ckptd_options *options);
void team_close(void);
void team_clear_parts(void);

/* `options` with the rank's socket and place. */
ckptd_options team_options(uint32_t rank, const ckptd_options *options);

/* Fills the rank's parts with the step as the seed, and saves them. */
ckptd_ticket team_save_one(uint32_t rank, int64_t step);
void team_save(int64_t step);
void team_wait(void);
void team_commit(int64_t step);

/* Every rank's wait must fail so, and leave no more than the cause behind. */
void team_expect_failure(ckptd_code code, const char *words);

/* Every rank restores the latest checkpoint, which `saved_by` ranks wrote, and checks each byte. */
void team_expect_latest(int64_t step, uint32_t saved_by);

/* Reads `wanted` from the latest checkpoint with no handle, as that rank. */
ckptd_code team_read(const test_state *wanted, uint32_t rank);

pid_t team_daemon_pid(uint32_t node);

void team_touch(const char *path);
size_t team_count_files(const char *pattern);
void team_await_file(const char *pattern);

#endif
