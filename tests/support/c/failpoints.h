/* The real daemon with failpoints, so that a test decides where a save stands when something
 * happens. A failpoint is a file in the test's folder, and so outlives the daemon. */
#ifndef CKPTD_TESTS_SUPPORT_C_FAILPOINTS_H
#define CKPTD_TESTS_SUPPORT_C_FAILPOINTS_H

#include <stdbool.h>
#include <stdint.h>

#define FAILPOINT_VARIABLE "FAILPOINT_FOLDER"

#define FAILPOINT_STALL "failpoint.stall"             /* writes hang until it is cleared */
#define FAILPOINT_FULL "failpoint.full"               /* writes fail with ENOSPC */
#define FAILPOINT_DIE_WRITING "failpoint.die-writing" /* a write kills the daemon, once */
#define FAILPOINT_DIE_ALWAYS "failpoint.die-always"   /* and every later daemon too */
#define FAILPOINT_DIE_UNREPORTED \
    "failpoint.die-unreported" /* it is killed once, between a commit and its event */
#define FAILPOINT_NO_LINKS "failpoint.no-links"         /* hard links fail with EPERM */
#define FAILPOINT_TOO_MANY_LINKS "failpoint.many-links" /* or with EMLINK */
#define FAILPOINT_STALLED "failpoint.stalled" /* no failpoint, but the sign that a write hangs */

/* fixture_begin, after which the library starts the daemon with failpoints. */
void failpoints_begin(void);

/* Clears the stall, which would keep the daemon from ending, and calls fixture_end. */
void failpoints_end(void);

/* Writes that start before `from_offset` in their file pass. */
void failpoint_set(const char *failpoint, uint64_t from_offset);
void failpoint_clear(const char *failpoint);
bool failpoint_is_set(const char *failpoint);

void failpoint_await_stall(void);

#endif
