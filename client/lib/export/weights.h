/* Which tensors an export holds, under which names and as which types. */
#ifndef CKPTD_LIB_EXPORT_WEIGHTS_H
#define CKPTD_LIB_EXPORT_WEIGHTS_H

#include "client/lib/export/models.h"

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

ckptd_code weights_gather(const ckptd_reader *reader, const choice *chosen,
                          const ckptd_export_options *options, weights *gathered,
                          ckptd_error *error);
void weights_free(weights *gathered);

#endif
