/* Host memory is pinned in windows, and one copy must stay within one of them. cuda_pin and
 * cuda_unpin are declared in staging.h. */
#ifndef CKPTD_LIB_CUDA_PINS_H
#define CKPTD_LIB_CUDA_PINS_H

#include "client/lib/cuda/staging.h"
#include "common/util/size.h"

/* The process's other CUDA calls wait while a window is being pinned, so this bounds the pause
 * that warming in the background can cause. */
#define CUDA_WINDOW_BYTES (256 * MIB)

/* How many of the `size_bytes` at `host` one copy may cover. `pins` may be NULL. */
uint64_t cuda_pins_span(const cuda_pins *pins, const void *host, uint64_t size_bytes);

/* Frees `pins` but leaves the memory pinned, for a device that may still use it. NULL is fine. */
void cuda_pins_abandon(cuda_pins *pins);

#endif
