/* The models in a checkpoint, and the one that a key means. docs/internals/state.md specifies their
 * records.
 */
#ifndef CKPTD_LIB_EXPORT_MODELS_H
#define CKPTD_LIB_EXPORT_MODELS_H

#include "common/util/json.h"

typedef struct model {
    const char *key;
    const cJSON *record;    /* NULL for a model that is known only by the names of its tensors */
    bool is_part;           /* of another, and so never chosen unless it is asked for */
    const char *pretrained; /* the path of its weights, if pretrained.h applies to it; or NULL */
} model;

/* Zeroed, it is empty. Free it whatever the result of a call. */
typedef struct models {
    ARRAY(model) list;
    cJSON *document;
    arena keys;
} models;

ckptd_code models_find(ckptd_reader *reader, models *found, ckptd_error *error);
void models_free(models *found);

/* What to export. It borrows from the models. */
typedef struct choice {
    const char *key;
    const cJSON *record; /* of the model at that very key, or NULL */
    const model *whole;  /* the outermost model at or above the key, or NULL */
    bool owns_files;     /* whether side files with plain names, such as config.json, describe it */
    const char *pretrained; /* as in the model at that very key, or NULL */
} choice;

/* `key` is NULL for the only model. */
ckptd_code models_choose(models *found, const ckptd_reader *reader, const char *key, choice *chosen,
                         ckptd_error *error);

/* Whether it is a tensor of the user's, and not an opaque entry, a bare storage or part of a dict's
 * _metadata. */
bool models_is_tensor(const ckptd_entry *entry);

#endif
