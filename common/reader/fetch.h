/* Reading chunks into tensors. */
#ifndef CKPTD_READER_FETCH_H
#define CKPTD_READER_FETCH_H

#include <stdatomic.h>

#include "common/reader/device_upload.h"
#include "common/reader/read_pool.h"

#define FETCH_HOST_ONLY "tensor '%s' is on a device, and this reader fills only host memory"

/* A faster source of some chunks than the store. Zeroed, there is none. */
typedef struct chunk_cache {
    /* Copies a whole chunk to `raw`, and returns true only if those bytes have the hash that the
     * index gives. Several threads call it at once. */
    bool (*copy)(void *context, const chunk_read *which, void *raw);
    void (*close)(void *context);
    void *context;
} chunk_cache;

typedef struct fetch_counters {
    _Atomic uint64_t cached_bytes; /* that came from the cache */
    bool wrote_targets;            /* some read has got as far as the caller's memory */
} fetch_counters;

/* Checks the request against the index, and fills the tensors but for views. `upload` is NULL if
 * there is no way to a device. It adds to `counters`, whatever the result. */
ckptd_code fetch_tensors(const read_pool_input *from, const chunk_cache *cache,
                         const device_upload *upload, const ckptd_tensor *tensors, size_t count,
                         fetch_counters *counters, ckptd_error *error);

#endif
