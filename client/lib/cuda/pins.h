/* Host memory is pinned in windows, and one copy must stay within one of them. */
#ifndef CKPTD_LIB_CUDA_PINS_H
#define CKPTD_LIB_CUDA_PINS_H

#include <stdbool.h>

#include "ckptd.h"
#include "common/util/size.h"

/* The process's other CUDA calls wait while a window is being pinned, so this bounds the pause
 * that warming in the background can cause. */
#define CUDA_WINDOW_BYTES (256 * MIB)

/* One slot's registration with the runtime. */
typedef struct cuda_pins cuda_pins;

/* Pins [base, base + size_bytes), which is page-aligned and faulted in. On failure nothing stays
 * pinned, and the slot still works unpinned. Any thread may call it. */
ckptd_code cuda_pin(void *base, uint64_t size_bytes, int device, cuda_pins **pins,
                    ckptd_error *error);

/* Called after each window that is pinned or unpinned. Pinning ends with CKPTD_ERR_CLOSED if it
 * returns false. */
typedef bool cuda_progress(void *user);

/* cuda_pin for memory so large that others must see it advance. `user` outlives the pins. */
ckptd_code cuda_pin_reporting(void *base, uint64_t size_bytes, int device, cuda_progress *progress,
                              void *user, cuda_pins **pins, ckptd_error *error);

/* Must come before the memory is unmapped, from any thread. NULL is fine. */
void cuda_unpin(cuda_pins *pins);

/* How many of the `size_bytes` at `host` one copy may cover. `pins` may be NULL. */
uint64_t cuda_pins_span(const cuda_pins *pins, const void *host, uint64_t size_bytes);

/* Frees `pins` but leaves the memory pinned, for a device that may still use it. NULL is fine. */
void cuda_pins_abandon(cuda_pins *pins);

#endif
