/* What a job's slot holds, mapped and checked. */
#ifndef CKPTD_DAEMON_SESSION_STAGED_DATA_H
#define CKPTD_DAEMON_SESSION_STAGED_DATA_H

#include "daemon/session/job.h"
#include "proto/slot_table.h"

typedef struct staged_data {
    table layout;
    const char *data; /* the slot, or the ring of a save in windows */
    char *ring;
    uint64_t ring_bytes;
    ckptd_file files[CKPTD_MAX_FILES]; /* those past the request's are empty */
} staged_data;

/* It also sets the job's total_bytes. Whatever the result, staged_data_close must follow. */
ckptd_code staged_data_open(job *work, slot_map_view *view, staged_data *opened,
                            ckptd_error *error);
void staged_data_close(staged_data *opened);

#endif
