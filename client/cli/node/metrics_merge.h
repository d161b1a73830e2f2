/* Merges the Prometheus text of several daemons into one that is valid whatever they sent. One bad
 * line would make a scraper drop all the others, and a daemon may be another user's. */
#ifndef CKPTD_CLI_NODE_METRICS_MERGE_H
#define CKPTD_CLI_NODE_METRICS_MERGE_H

#include <regex.h>
#include <stdio.h>

#include "common/util/buffer.h"

typedef struct metric_family {
    char *name;
    char *help; /* whole lines, or NULL */
    char *type;
    buffer samples;
} metric_family;

typedef struct metrics_merge {
    regex_t heading; /* what a line may look like */
    regex_t sample;
    regex_t bucket;
    ARRAY(metric_family) families;
    void *series; /* a search tree of those that it has */
} metrics_merge;

void metrics_merge_init(metrics_merge *self);

/* Adds all of `text` but series that are there already, or fails and adds nothing. */
ckptd_code metrics_merge_add(metrics_merge *self, const char *text, ckptd_error *error);

typedef struct socket_health {
    const char *path;
    bool is_up;
} socket_health;

/* Adds the family ckptd_up, with a sample for each socket. */
void metrics_merge_add_up(metrics_merge *self, const socket_health *sockets, size_t count);

void metrics_merge_print(const metrics_merge *self, FILE *stream);
void metrics_merge_free(metrics_merge *self);

#endif
