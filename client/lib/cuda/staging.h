/* Copies from CUDA devices into slots.
 *
 * Nothing here touches CUDA until it is given a device. Every call leaves the calling thread's
 * current device as it found it, and makes no context on a device that was not named. */
#ifndef CKPTD_LIB_CUDA_STAGING_H
#define CKPTD_LIB_CUDA_STAGING_H

#include "client/lib/cuda/pins.h"

/* A handle's side streams, one per device, made on first use. */
typedef struct cuda_stager cuda_stager;

/* Loads the runtime. Fails with CKPTD_ERR_CUDA, and the reason, where CUDA cannot be used. */
ckptd_code cuda_stager_create(cuda_stager **stager, ckptd_error *error);
void cuda_stager_free(cuda_stager *stager);

typedef struct cuda_copy {
    const char *name; /* of the tensor, for errors */
    const void *source;
    void *target; /* in the slot */
    uint64_t size_bytes;
    int device;
    void *stream;
} cuda_copy;

/* Checks what can be checked without copying: each device exists, and no stream is capturing.
 * `target` is not read. */
ckptd_code cuda_stage_check(cuda_stager *stager, const cuda_copy *copies, size_t count,
                            ckptd_error *error);

/* The copies of one save, under way. */
typedef struct cuda_batch cuda_batch;

/* Queues the copies behind the work on their streams, and makes those streams wait for them. It
 * does not wait itself. `pins` is NULL for an unpinned slot. On failure some copies may be
 * running, and then there is a batch all the same, to be finished before the stager is freed. */
ckptd_code cuda_stage_start(cuda_stager *stager, const cuda_pins *pins, const cuda_copy *copies,
                            size_t count, cuda_batch **batch, ckptd_error *error);

/* Blocks until the copies have landed or failed, and frees the batch. It is called on a thread of
 * the library's own, while the trainer's thread may be starting another batch or capturing a
 * graph. */
ckptd_code cuda_stage_finish(cuda_batch *batch, ckptd_error *error);

/* The same in two steps, for copies that no stream waits for. The first, on the trainer's thread,
 * has the side streams wait for the work now on the copies' streams. The second, on any one thread,
 * makes the copies or a part of them, and blocks until none is running. */
ckptd_code cuda_stage_follow(cuda_stager *stager, const cuda_copy *copies, size_t count,
                             ckptd_error *error);
ckptd_code cuda_stage_run(cuda_stager *stager, const cuda_pins *pins, const cuda_copy *copies,
                          size_t count, ckptd_error *error);

#endif
