/* The symbolic links in a run. One whose target is a plain name, such as best -> checkpoint-500, is
 * a label, whoever made it. Any link that leads to a checkpoint keeps it from being pruned.
 *
 * Where a filesystem has no symbolic links, a label is a file such as best.ckptd-label, which holds
 * the target's name. It counts on any filesystem. */
#ifndef CKPTD_REPO_LABEL_H
#define CKPTD_REPO_LABEL_H

#include "common/format/names.h"
#include "common/fs/folder.h"

typedef struct label {
    const char *name;   /* its path from the run */
    const char *target; /* of a label, the name of the folder beside it */
    bool is_label;
} label;

/* Zeroed, it is empty. Once sorted, the labels come last, in order of target and then of name. */
typedef struct label_list {
    label *items;
    size_t count;
    size_t capacity;
    arena names;
} label_list;

/* Adds the link at the path `name`. One that is gone is CKPTD_ERR_NOT_FOUND. */
ckptd_code label_list_add(const folder *run, const char *name, label_list *list, bool *is_label,
                          ckptd_error *error);

/* Adds the label that the run's plain file `file_name` stands for, if it stands for one. */
ckptd_code label_list_add_file(const folder *run, const char *file_name, label_list *list,
                               ckptd_error *error);

/* Adds the links in the run's child folder `inner`, or in the run itself if that is NULL. */
ckptd_code label_list_add_all(const folder *run, const char *inner, label_list *list,
                              ckptd_error *error);

void label_list_sort(label_list *list);
void label_list_free(label_list *list);

/* In a sorted list: how many labels point at the folder `target`. They start at *first. */
size_t label_list_find(const label_list *list, const char *target, const label **first);

/* In a sorted list: a link that leads to or into the folder `target`, other than the one called
 * `except`, which may be NULL. NULL if there is none. */
const label *label_list_find_keeper(const folder *run, const label_list *list, const char *target,
                                    const char *except);

/* The name that the label points at. It is empty if the run's child `name` is something else. With
 * neither such a child nor such a label, the result is CKPTD_ERR_NOT_FOUND. */
ckptd_code label_read(const folder *run, const char *name, entry_name *target, ckptd_error *error);

/* The same, but only whether it is a label. */
ckptd_code label_probe(const folder *run, const char *name, bool *is_label, ckptd_error *error);

/* These two go by way of the folder at `work_path` in the run. For a job that is its epoch, so a
 * fenced one changes nothing. They do not sync the run. */

/* Makes the label, or moves it in one step. */
ckptd_code label_set(const folder *run, const char *work_path, const char *name, const char *target,
                     ckptd_error *error);
ckptd_code label_remove(const folder *run, const char *work_path, const char *name,
                        ckptd_error *error);

/* For a link that is no label. If its target passes through the run's folder `from`, it is
 * replaced, durably, by one that passes through `to`. It goes by way of `work_path`, as label_set
 * does. */
ckptd_code label_redirect(const folder *run, const char *work_path, const label *link,
                          const char *from, const char *to, ckptd_error *error);

#endif
