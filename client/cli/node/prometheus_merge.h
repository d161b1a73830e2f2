/* Merges the Prometheus text of several daemons into one that is valid whatever they sent. */
#ifndef CKPTD_CLI_NODE_PROMETHEUS_MERGE_H
#define CKPTD_CLI_NODE_PROMETHEUS_MERGE_H

#include "common/util/buffer.h"

typedef struct family {
    char *name;
    char *help; /* whole lines, or NULL */
    char *type;
    buffer samples;
} family;

typedef struct exposition {
    ARRAY(family) families;
    void *series; /* a search tree of those that it has */
} exposition;

/* Adds all of `text` but series that are there already, or fails and adds nothing. */
ckptd_code prometheus_merge_add(exposition *self, const char *text, ckptd_error *error);

/* Appends `value` as it stands between the quotes of a label. */
void prometheus_merge_quote(buffer *out, const char *value);

/* Prints it and frees it. */
void prometheus_merge_print(exposition *self);

#endif
