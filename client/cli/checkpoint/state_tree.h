/* The names and the structure that Python gives a dict of tensors at a key path, as
 * docs/internals/state.md specifies them. */
#ifndef CKPTD_CLI_CHECKPOINT_STATE_TREE_H
#define CKPTD_CLI_CHECKPOINT_STATE_TREE_H

#include "common/util/buffer.h"

#define STATE_TREE_STRUCTURE_NAME "%structure"
#define STATE_TREE_RECORDS_NAME "%models"

typedef struct state_tree {
    buffer structure; /* complete after state_tree_finish */
    buffer records;   /* say that the dict is a model, for an export */
    buffer prefix;    /* of every name */
    buffer values;
    size_t depth;
    size_t count;
    arena names;
} state_tree;

/* `key` has "/" between its levels, and is "" for the root. Whatever the result, state_tree_free
 * must follow. */
ckptd_code state_tree_begin(state_tree *tree, const char *key, ckptd_error *error);

/* Adds a key to the dict. Returns its tensor's name, which lasts until state_tree_free. */
const char *state_tree_add(state_tree *tree, const char *key);

ckptd_code state_tree_finish(state_tree *tree, ckptd_error *error);
void state_tree_free(state_tree *tree);

#endif
