/* The node's memory for slots. Shared memory runs out with the OOM killer rather than an error, so
 * clients ask before they allocate. */
#ifndef CKPTD_DAEMON_BUDGET_H
#define CKPTD_DAEMON_BUDGET_H

#include "daemon/run.h"

/* Replaces the run's grant with up to `slots` slots of slot_bytes; a refusal leaves it as it was.
 * With `held`, the client has that memory already, and it is only counted. */
ckptd_code budget_grant(run *asker, uint64_t slot_bytes, uint64_t slots, bool held,
                        ckptd_error *error);

void budget_release(run *holder);

#endif
