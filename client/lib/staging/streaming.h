/* Copies the pieces of a save in windows into the slot's ring. The ring cannot hold all of a
 * tensor, so those that are not row-major are put in that order here, and not by the daemon. */
#ifndef CKPTD_LIB_STAGING_STREAMING_H
#define CKPTD_LIB_STAGING_STREAMING_H

#include "client/lib/staging/layout.h"

typedef struct streaming_copy {
    device_waiter *devices;
    const save_layout *layout; /* without the next two */
    copy_list reordered_on_host;
    copy_list reordered_on_devices;
    slot *target;
    waiter *wait;
} streaming_copy;

/* Takes the reordered tensors out of the layout's lists. Whatever the result, streaming_end must
 * follow. */
ckptd_code streaming_begin(streaming_copy *self, save_layout *layout, device_waiter *devices,
                           slot *target, waiter *wait, ckptd_error *error);

/* With the lock, which it releases meanwhile. The piece must not end within an element. It has
 * landed when this succeeds. */
ckptd_code streaming_copy_piece(streaming_copy *self, const copy_range *piece, ckptd_error *error);

void streaming_end(streaming_copy *self);

#endif
