/* A pack is linked only if it was lately read back from the disk and found sound. Linking does not
 * make a file younger, so its times are refreshed here too, for filesystems that purge by age. */
#ifndef CKPTD_DAEMON_PIPELINE_READ_BACK_H
#define CKPTD_DAEMON_PIPELINE_READ_BACK_H

#include "daemon/pipeline/encode_pool.h"
#include "daemon/pipeline/pack_sources.h"

typedef struct verified_pack {
    uint64_t inode; /* with the next two, it tells whether a file is still that one */
    uint64_t modified_ns;
    hash128 hash;
    uint64_t checked_ms;
} verified_pack;

typedef ARRAY(verified_pack) verified_packs;

/* It is all borrowed. */
typedef struct read_back_input {
    encode_pool *encoders;
    const verified_packs *known; /* sorted */
    const struct stat *model;    /* a link must have this file's mode and owner */
    time_t job_began_s;
    heartbeat *alive;
} read_back_input;

/* For any thread that may wait for the disk. CKPTD_ERR_DAMAGED and CKPTD_ERR_IO blame the file. */
ckptd_code read_back_pack(const read_back_input *input, const pack_source *source,
                          const file_record *record, verified_pack *verified, ckptd_error *error);

void read_back_sort(verified_packs *packs);

#endif
