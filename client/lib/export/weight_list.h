/* The tensors of an export. */
#ifndef CKPTD_LIB_EXPORT_WEIGHT_LIST_H
#define CKPTD_LIB_EXPORT_WEIGHT_LIST_H

#include <stdint.h>

#include "common/util/buffer.h"

typedef struct weight {
    const char *name; /* in the export */
    const ckptd_entry *entry;
    ckptd_dtype dtype;
    uint64_t size_bytes;
} weight;

/* Zeroed, it is empty. Free it whatever the result of a call. */
typedef struct weights {
    ARRAY(weight) list;
    uint64_t size_bytes;
    arena names;
} weights;

#endif
