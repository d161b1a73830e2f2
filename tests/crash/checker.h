/* The checker of a run, which runs after every fault. */
#ifndef CKPTD_TESTS_CRASH_CHECKER_H
#define CKPTD_TESTS_CRASH_CHECKER_H

#include "tests/crash/control.h"

/* Before recovery and after it: everything listed verifies and restores byte for byte; each
 * acknowledged checkpoint that retention keeps is there, once; no name or label is behind. Then:
 * nothing is left over, a second recovery changes nothing, and a new save works. */
bool checker_run(const char *run);
bool checker_run_on_sandbox(void);

/* The same, where a daemon may still be finishing a dead trainer's saves: it begins at recovery. */
bool checker_run_beside_daemon(const char *run);

/* Whether no epoch of the run holds any part of a save. */
bool checker_finds_no_leftovers(const char *run);

/* Whether that checkpoint or lone file verifies, and holds the bytes of its step. */
bool checker_finds_whole(const char *path, int64_t *step);

/* Whether nothing in the folder matches the pattern. */
bool checker_finds_none(const char *run, const char *pattern);

#endif
