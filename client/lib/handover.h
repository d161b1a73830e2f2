/* The thread that passes a save on to the link once its device copies have landed. */
#ifndef CKPTD_LIB_HANDOVER_H
#define CKPTD_LIB_HANDOVER_H

#include "client/lib/handle.h"

/* Loads CUDA and starts the thread, unless that has been done. */
ckptd_code handover_start(ckptd *handle, ckptd_error *error);

/* With the mutex held: waits for copies into a busy slot. If the wait fails first, the slot stays
 * busy until they are done. */
ckptd_code handover_await(ckptd *handle, cuda_batch *copies, slot *place, waiter *wait,
                          ckptd_error *error);

#endif
