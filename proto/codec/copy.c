#include "proto/codec/copy.h"

#include <string.h>

#include "proto/codec/kernels.h"

/* Below this, the fence after streaming stores costs more than they save. */
#define STREAMING_MIN_BYTES 16384

void copy_streaming_portable(void *target, const void *source, size_t size)
{
    memcpy(target, source, size);
}

void copy_streaming(void *target, const void *source, size_t size)
{
    if (size >= STREAMING_MIN_BYTES) {
        kernels_best()->copy_streaming(target, source, size);
    } else if (size > 0) {
        memcpy(target, source, size);
    }
}
