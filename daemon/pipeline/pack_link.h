/* Unchanged data is not written again. A pack of the newest checkpoint becomes a hard link in the
 * save if the full hash of each of its chunks is that of the slot's bytes, and the pack has lately
 * been read back from the disk. Whatever goes wrong on the way there, the pack is written. */
#ifndef CKPTD_DAEMON_PIPELINE_PACK_LINK_H
#define CKPTD_DAEMON_PIPELINE_PACK_LINK_H

#include "daemon/pipeline/fingerprint.h"
#include "daemon/pipeline/rate_limit.h"

struct part_writer_input;

/* A pack that was read back and found sound. */
typedef struct verified_pack {
    uint64_t inode; /* with the next two, it tells whether a file is still that one */
    uint64_t modified_ns;
    hash128 hash;
    uint64_t checked_ms;
} verified_pack;

/* What one rank's saves of an epoch hand on to the next. Zeroed, it is empty. */
typedef struct pack_link_memory {
    mark_set marks;
    mark_set fresh_marks;        /* of the save under way */
    ARRAY(verified_pack) proofs; /* of the packs that were last linked, sorted */
    uint64_t doubts;             /* the client's count, when they were */
    uint64_t refused_until_ms;   /* the filesystem has no links, so none is tried until then */
} pack_link_memory;

/* Links what it can, and routes the other parcels. Damage that it finds goes to input->warning. */
ckptd_code pack_link_unchanged(const struct part_writer_input *input, chunk_list *list, pulse *life,
                               ckptd_error *error);

/* Call it when all parcels have been written. */
void pack_link_remember(pack_link_memory *memory, const chunk_list *list);

void pack_link_forget(pack_link_memory *memory);

#endif
