/* The thread that passes a save on to the link once its device copies have landed. */
#ifndef CKPTD_LIB_HANDOVER_H
#define CKPTD_LIB_HANDOVER_H

#include "client/lib/handle.h"

/* Loads CUDA and starts the thread, unless that has been done. */
ckptd_code handover_start(ckptd *handle, ckptd_error *error);

#endif
