/* The real daemon with traps, so that a test decides where a save stands when something happens.
 * A trap is a file in the test's folder, and so outlives the daemon. */
#ifndef CKPTD_TESTS_SUPPORT_C_RIG_H
#define CKPTD_TESTS_SUPPORT_C_RIG_H

#include <stdbool.h>
#include <stdint.h>

#define RIG_VARIABLE "RIG_FOLDER"

#define RIG_STALL "rig.stall"               /* writes hang until it is cleared */
#define RIG_FULL "rig.full"                 /* writes fail with ENOSPC */
#define RIG_DIE_WRITING "rig.die-writing"   /* a write kills the daemon, once */
#define RIG_DIE_ALWAYS "rig.die-always"     /* and every later daemon too */
#define RIG_DIE_UNHEARD "rig.die-unheard"   /* it is killed once, between a commit and the news */
#define RIG_NO_LINKS "rig.no-links"         /* hard links fail with EPERM */
#define RIG_TOO_MANY_LINKS "rig.many-links" /* or with EMLINK */
#define RIG_STALLED "rig.stalled"           /* no trap, but the sign that a write hangs */

/* fixture_begin, after which the library starts the rigged daemon. */
void rig_begin(void);

/* Clears the stall, which would keep the daemon from ending, and calls fixture_end. */
void rig_end(void);

/* Writes that start before `from_offset` in their file pass. */
void rig_set(const char *trap, uint64_t from_offset);
void rig_clear(const char *trap);
bool rig_is_set(const char *trap);

void rig_await_stall(void);

#endif
