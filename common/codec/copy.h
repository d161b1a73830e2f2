/* Copying memory that will not be read again soon. */
#ifndef CKPTD_CODEC_COPY_H
#define CKPTD_CODEC_COPY_H

#include <stddef.h>

#include "common/codec/hash.h"

/* Below this, the fence after streaming stores costs more than they save. */
#define COPY_STREAMING_MIN_BYTES 16384

/* memcpy that writes past the caches where that is faster. Any size and alignment. Its stores are
 * ordered before whatever the thread does next. */
void copy_streaming(void *target, const void *source, size_t size);

/* The same, and gives the hash of the source, each byte of which is hashed after it is copied. */
hash128 copy_and_hash(void *target, const void *source, size_t size);

/* Orders the stores of a kernel's copy before whatever the thread does next. */
void copy_settle(void);

#endif
