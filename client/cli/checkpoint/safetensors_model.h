/* A model in safetensors: one file, or the shards that an index names. */
#ifndef CKPTD_CLI_CHECKPOINT_SAFETENSORS_MODEL_H
#define CKPTD_CLI_CHECKPOINT_SAFETENSORS_MODEL_H

#include "client/cli/checkpoint/input_file.h"
#include "common/interop/safetensors_header.h"
#include "common/tensor/name_map.h"

typedef struct safetensors_model_file {
    input_file source;
    uint64_t data_offset;
    safetensors_header header;
} safetensors_model_file;

typedef struct safetensors_model_tensor {
    const char *name;
    const safetensors_model_file *file;
    const safetensors_item *item;
} safetensors_model_tensor;

/* A name that was left out of the file because it is tied to tensor number `target`. */
typedef struct safetensors_model_tie {
    const char *name;
    size_t target;
} safetensors_model_tie;

typedef struct safetensors_model {
    const char *path;   /* of the sole file, or of the index */
    const char *folder; /* where its configs lie; NULL for a file that is no model's */
    bool is_folder;     /* the user named that folder, and not a file in it */
    ARRAY(safetensors_model_file) files;
    ARRAY(safetensors_model_tensor) tensors;
    ARRAY(safetensors_model_tie) ties;
    name_map names; /* of the tensors */
    arena memory;
} safetensors_model;

/* `path` is a file, an index or a folder. Every header is checked, and no tensor is read. Whatever
 * the result, safetensors_model_close must follow. */
ckptd_code safetensors_model_open(const char *path, safetensors_model *model, ckptd_error *error);

/* Reads a part of tensor number `index`. */
ckptd_code safetensors_model_read(const safetensors_model *model, size_t index, uint64_t offset,
                                  void *target, uint64_t size_bytes, ckptd_error *error);

/* "<folder>/<name>", which lasts until safetensors_model_close. */
const char *safetensors_model_path(safetensors_model *model, const char *name);

/* What follows the last "/". */
const char *safetensors_model_last_part(const char *path);

void safetensors_model_close(safetensors_model *model);

#endif
