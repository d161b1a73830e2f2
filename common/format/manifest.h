/* manifest.json: the root of a checkpoint, from which every other byte of it is checked. */
#ifndef CKPTD_FORMAT_MANIFEST_H
#define CKPTD_FORMAT_MANIFEST_H

#include "common/format/index.h"
#include "common/fs/folder.h"

#define MANIFEST_VERSION 2
#define MANIFEST_MAX_BYTES (16 * MIB)

typedef struct manifest {
    uint32_t version; /* as it was read */
    /* The commit adds these three. Format 1 has none of them, and they are then zero. */
    uint64_t commit;
    token run;             /* the id of the run that it was committed to */
    bool follows_format_1; /* that run held checkpoints of format 1 then */
    save_meta meta;
    index_totals totals;  /* over all ranks; stored_bytes counts the indexes too */
    file_record *indexes; /* one per rank */
    bool has_shard_sets;  /* several sets of ranks each cover some tensor */
    arena memory;         /* owns all that is pointed to */
} manifest;

/* A missing or wrong manifest is CKPTD_ERR_DAMAGED, and one that needs a newer release
 * CKPTD_ERR_UNSUPPORTED. On failure there is nothing to free. */
ckptd_code manifest_read(store checkpoint, manifest *parsed, ckptd_error *error);
ckptd_code manifest_parse(const char *text, size_t length, manifest *parsed, ckptd_error *error);

/* Makes the manifest for a folder in which every rank's part is complete, and checks that they
 * are. A part that is absent or wrong is CKPTD_ERR_DAMAGED. */
ckptd_code manifest_gather(store save, manifest *gathered, ckptd_error *error);

/* Writes and syncs it. The folder's entry for it is not yet durable. */
ckptd_code manifest_publish(const folder *save, const manifest *root, ckptd_error *error);

void manifest_free(manifest *root);

#endif
