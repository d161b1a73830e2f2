/* A model in safetensors: one file, or the shards that an index names. */
#ifndef CKPTD_CLI_BUNDLE_H
#define CKPTD_CLI_BUNDLE_H

#include "client/cli/input.h"
#include "proto/format/namemap.h"
#include "proto/safetensors/header.h"

typedef struct bundle_file {
    input source;
    uint64_t data_offset;
    safetensors_header header;
} bundle_file;

typedef struct bundle_tensor {
    const char *name;
    const bundle_file *file;
    const safetensors_item *item;
} bundle_tensor;

/* A name that was left out of the file because it is tied to tensor number `target`. */
typedef struct bundle_tie {
    const char *name;
    size_t target;
} bundle_tie;

typedef struct bundle {
    const char *path;   /* of the sole file, or of the index */
    const char *folder; /* where its configs lie; NULL for a file that is no model's */
    bool is_folder;     /* the user named that folder, and not a file in it */
    ARRAY(bundle_file) files;
    ARRAY(bundle_tensor) tensors;
    ARRAY(bundle_tie) ties;
    namemap names; /* of the tensors */
    arena memory;
} bundle;

/* `path` is a file, an index or a folder. Every header is checked, and no tensor is read. Whatever
 * the result, bundle_close must follow. */
ckptd_code bundle_open(const char *path, bundle *opened, ckptd_error *error);

/* Reads a part of tensor number `index`. */
ckptd_code bundle_read(const bundle *opened, size_t index, uint64_t offset, void *target,
                       uint64_t size_bytes, ckptd_error *error);

/* "<folder>/<name>", which lasts until bundle_close. */
const char *bundle_path(bundle *opened, const char *name);

/* What follows the last "/". */
const char *bundle_last_part(const char *path);

void bundle_close(bundle *opened);

#endif
