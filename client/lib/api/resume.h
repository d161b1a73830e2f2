/* A handle's part in a restore: what it gives the reader, and what its next saves must know of the
 * result. All of it is for the caller's thread, with no lock held. */
#ifndef CKPTD_LIB_API_RESUME_H
#define CKPTD_LIB_API_RESUME_H

#include "common/fs/folder.h"

typedef struct resume_source {
    ckptd_read_options options; /* the caller's, with the handle's hooks, rank and defaults */
    const folder *run;          /* the handle's, open until that is closed */
    bool is_one_of_many;        /* ranks */
} resume_source;

/* Checks the handle and `options`, either of which may be NULL, and waits for the handle's saves.
 */
ckptd_code resume_begin(ckptd *handle, const ckptd_read_options *options, resume_source *source,
                        ckptd_error *error);

/* A dead trainer's slot. Nothing in it has been checked. */
typedef struct resume_slot {
    int fd; /* borrowed for the time of the call: map it, and do not close it */
    uint64_t size_bytes;
    uint64_t table_offset;
    uint64_t table_bytes;
} resume_slot;

/* Calls `use` if the handle has inherited a slot that holds `step`. It must not use the handle. */
void resume_lend_slot(ckptd *handle, int64_t step,
                      void (*use)(void *context, const resume_slot *inherited), void *context);

typedef struct resume_result {
    uint64_t lineage;
    /* The newer commits that were passed over, as in retention_policy; both 0 if none was. */
    uint64_t damaged_from;
    uint64_t damaged_to;
    uint64_t memory_bytes; /* read from the inherited slot */
} resume_result;

/* Has the next saves continue the restored checkpoint. It does nothing for a handle that is NULL or
 * another process's. */
void resume_end(ckptd *handle, const resume_result *result);

#endif
