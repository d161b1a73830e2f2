/* Waiting for saves. */
#ifndef CKPTD_LIB_API_WAIT_H
#define CKPTD_LIB_API_WAIT_H

#include "client/lib/session/handle.h"

/* With the lock: has a save that is in memory written out, and waits until every save
 * accepted so far is settled, and its pruning done. It reports no failure but its own. */
ckptd_code wait_until_settled(ckptd *handle, const ckptd_hooks *hooks, ckptd_error *error);

/* With the lock: waits until the daemon has pruned after the saves that are durable by now. */
ckptd_code wait_until_pruned(ckptd *handle, const ckptd_hooks *hooks, ckptd_error *error);

#endif
