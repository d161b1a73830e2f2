/* Copies from devices in pieces, with the copy engine left idle after each.
 *
 * A device's copies to the host share one engine, which ignores the priority of streams and runs
 * what one stream has queued as a block. The trainer's loss.item() would wait for a whole snapshot
 * that was queued at once; this way it waits for one piece at most. */
#ifndef CKPTD_LIB_CUDA_PACED_COPY_H
#define CKPTD_LIB_CUDA_PACED_COPY_H

#include "client/lib/cuda/staging.h"

/* 0.7 ms at 25 GB/s, which is still long beside the time that a thread takes to wake. */
#define CUDA_PIECE_BYTES (UINT64_C(16) << 20)

typedef struct cuda_paced_copy cuda_paced_copy;

/* On the trainer's thread: fixes the copies' place behind the work now on their streams, which do
 * not wait for them. It queues no copy, and keeps its own of the list and the names. The stager
 * starts no later save until this is freed. */
ckptd_code cuda_paced_copy_create(cuda_stager *stager, const cuda_pins *pins,
                                  const cuda_copy *copies, size_t count, cuda_paced_copy **paced,
                                  ckptd_error *error);

/* On any one thread: copies a piece from each device, or all that is left, and blocks until no
 * copy is running, also on failure. */
ckptd_code cuda_paced_copy_step(cuda_paced_copy *paced, bool all_at_once, ckptd_error *error);

bool cuda_paced_copy_is_done(const cuda_paced_copy *paced);

/* NULL is fine. */
void cuda_paced_copy_free(cuda_paced_copy *paced);

#endif
