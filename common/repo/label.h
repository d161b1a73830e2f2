/* Labels: relative links in a run, such as best -> 000042-step-1000. Any link there to a
 * checkpoint's name is one, whoever made it. */
#ifndef CKPTD_REPO_LABEL_H
#define CKPTD_REPO_LABEL_H

#include "common/repo/catalog.h"

typedef struct label {
    const char *name;
    catalog_item target;
} label;

typedef struct label_list {
    label *items; /* in order of name */
    size_t count;
    size_t capacity;
    arena names;
} label_list;

/* Whatever the result, label_list_free must follow. */
ckptd_code label_list_read(const folder *run, label_list *list, ckptd_error *error);
void label_list_free(label_list *list);

bool label_points_at(const label *link, catalog_item item);

/* Before a commit: makes the save's labels as durable drafts in its epoch, so that a crash after
 * the commit cannot lose them. */
ckptd_code label_draft(const folder *run, const char *epoch_path, const save_meta *meta,
                       catalog_item target, ckptd_error *error);

/* Moves the epoch's drafts into the run, durably, if their checkpoint was committed; it deletes the
 * others. Something foreign with a label's name is left alone, and is a failure. */
ckptd_code label_publish(const folder *run, const char *epoch_path, ckptd_error *error);

/* It goes by way of the epoch, so a fenced writer removes nothing. The run is not synced. */
ckptd_code label_remove(const folder *run, const char *epoch_path, const char *name,
                        ckptd_error *error);

#endif
