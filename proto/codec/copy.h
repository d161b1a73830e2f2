/* Copying memory that will not be read again soon. */
#ifndef CKPTD_CODEC_COPY_H
#define CKPTD_CODEC_COPY_H

#include <stddef.h>

/* memcpy that writes past the caches where that is faster. Any size and alignment. Its stores are
 * ordered before whatever the thread does next. */
void copy_streaming(void *target, const void *source, size_t size);

#endif
