/* The checker of the workloads that write lone files. */
#ifndef CKPTD_TESTS_CRASH_LONE_CHECKER_H
#define CKPTD_TESTS_CRASH_LONE_CHECKER_H

#include <stdbool.h>

/* Each path holds nothing or a whole file that was saved to it, and none older than the last that
 * was acknowledged. The files have appeared in the order of the calls. Then a new file works in
 * each folder, and clears away what was left there. */
bool lone_checker_run(void);

#endif
