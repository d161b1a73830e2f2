/* The steps, of which the first three change nothing:
 *
 *     choose -> look for links that keep one -> verify one that stays
 *     -> remove their labels -> sync -> hide them -> look again -> sync -> delete the files
 *
 * A crash leaves each checkpoint whole or out of sight, and no label pointing at nothing. The
 * second look is for what has happened beside this: a new link, or a job that pruned the one that
 * was to stay. All is then put back. */
#include "client/lib/edit/deletion.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/edit/labelling.h"
#include "client/lib/edit/lookup.h"
#include "common/reader/selection.h"
#include "common/repo/retention.h"
#include "common/repo/scratch.h"
#include "common/util/hooks.h"

#define HOW_TO_FORCE "pass --force to remove it all the same"

typedef struct deleter {
    const ckptd_delete_options *options;
    source *run;
    catalog_items *chosen;
    ARRAY(const char *) dangling; /* labels that were named, and lead nowhere */
    bool needs_survivor;
    ARRAY(short_name) hidden; /* for the first of `chosen`; empty for one that is gone */
} deleter;

static bool is_chosen(const deleter *self, const char *name)
{
    for (size_t i = 0; i < self->chosen->count; i++) {
        if (strcmp(self->chosen->items[i]->name, name) == 0) {
            return true;
        }
    }
    return false;
}

static bool was_named(const deleter *self, const char *name)
{
    for (size_t i = 0; i < self->options->name_count; i++) {
        if (strcmp(self->options->names[i], name) == 0) {
            return true;
        }
    }
    return false;
}

static ckptd_code refuse_other(const folder *run, const char *name, ckptd_error *error)
{
    char path[PATH_MAX + sizeof(entry_name)];
    snprintf(path, sizeof path, "%s/%s", run->path, name);
    if (lone_file_is_marked(path)) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, "%s is " LONE_FILE_REFUSAL, path);
    }
    folder opened;
    catalog inner = {0};
    if (folder_follow(run, name, &opened, error) == CKPTD_OK) {
        catalog_refresh(&opened, &inner, error);
    }
    bool is_run = false;
    for (size_t i = 0; i < inner.count; i++) {
        is_run |= !inner.items[i]->is_link;
    }
    catalog_free(&inner);
    folder_close(&opened);
    return error_set(error, CKPTD_ERR_INVALID, "%s is %s", path,
                     is_run ? "a run: name one of its checkpoints, or give a step"
                            : "not a ckptd checkpoint");
}

static ckptd_code choose_name(deleter *self, const char *name, ckptd_error *error)
{
    const folder *run = &self->run->top;
    if (name == NULL || name[0] == '\0' || strchr(name, '/') != NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "a name in %s is empty or holds a \"/\"",
                         run->path);
    }
    const char *target = lookup_follow_labels(&self->run->list, name);
    catalog_item *item = catalog_find(&self->run->list, target);
    if (item != NULL && item->is_closed && !item->is_link) {
        return error_set(error, item->status, "%s", item->problem);
    }
    if (item != NULL) {
        return is_chosen(self, target) || array_push(self->chosen, item) ? CKPTD_OK
                                                                         : error_no_memory(error);
    }
    struct stat status;
    const ckptd_code code = folder_stat(run, target, &status, error);
    if (code == CKPTD_OK) {
        return refuse_other(run, name, error);
    }
    if (code == CKPTD_ERR_NOT_FOUND && target != name) {
        return array_push(&self->dangling, name) ? CKPTD_OK : error_no_memory(error);
    }
    return code == CKPTD_ERR_NOT_FOUND && self->options->force ? CKPTD_OK : code;
}

/* Another lineage's checkpoint of that step is another job's, and a folder that the user has put
 * aside goes only by its name. */
static ckptd_code choose_step(deleter *self, ckptd_error *error)
{
    const catalog *list = &self->run->list;
    const int64_t step = self->options->step;
    const catalog_item *aside = NULL;
    uint64_t lineage = 0;
    for (size_t i = list->count; i-- > 0;) {
        catalog_item *item = list->items[i];
        const bool has_meta = catalog_item_has_meta(item);
        if (item->step != step || (!has_meta && item->naming != NAMING_DEFAULT)) {
            continue;
        }
        if (item->membership != list->resumable ||
            (has_meta && lineage != 0 && item->root.meta.lineage != lineage)) {
            aside = item;
            continue;
        }
        lineage = has_meta ? item->root.meta.lineage : lineage;
        TRY(choose_name(self, item->name, error));
    }
    if (aside != NULL && self->chosen->count == 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "step %" PRId64 " is only in %s/%s, which was copied in or renamed: "
                         "give its path to remove it",
                         step, self->run->top.path, aside->name);
    }
    if (aside != NULL) {
        hooks_warn(&self->options->hooks, "%s/%s also holds step %" PRId64 ", and stays",
                   self->run->top.path, aside->name, step);
    }
    if (self->chosen->count == 0 && !self->options->force) {
        return selection_no_such_step(self->run, step, error);
    }
    return CKPTD_OK;
}

/* The chosen checkpoint that one of `links` leads to, or NULL. */
static const char *kept_by(const deleter *self, const label *link)
{
    if (link->is_label) {
        const char *target = lookup_follow_labels(&self->run->list, link->target);
        return is_chosen(self, target) ? target : NULL;
    }
    label sole = *link;
    const label_list links = {.items = &sole, .count = 1};
    for (size_t i = 0; i < self->chosen->count && !is_chosen(self, link->name); i++) {
        const char *name = self->chosen->items[i]->name;
        if (label_list_find_keeper(&self->run->top, &links, name, NULL) != NULL) {
            return name;
        }
    }
    return NULL;
}

static ckptd_code check_not_kept(const deleter *self, const label_list *links, ckptd_error *error)
{
    for (size_t i = 0; i < links->count; i++) {
        const label *link = &links->items[i];
        const char *kept = was_named(self, link->name) ? NULL : kept_by(self, link);
        if (kept != NULL) {
            return error_set(error, CKPTD_ERR_INVALID,
                             "%s/%s is kept by the %s '%s': " HOW_TO_FORCE, self->run->top.path,
                             kept, link->is_label ? "label" : "link", link->name);
        }
    }
    return CKPTD_OK;
}

/* Finds the newest that verifies among the chosen, or among the others. NULL if none does. With
 * `resumable`, only one that the run resumes from will do. */
static ckptd_code find_whole(const deleter *self, bool among_chosen, bool resumable,
                             const catalog_item **whole, ckptd_error *error)
{
    const catalog *list = &self->run->list;
    *whole = NULL;
    for (size_t i = list->count; *whole == NULL && i-- > 0;) {
        const catalog_item *item = list->items[i];
        if (item->status != CKPTD_OK || is_chosen(self, item->name) != among_chosen ||
            (resumable && item->membership != list->resumable)) {
            continue;
        }
        const ckptd_code code =
            lookup_verify(&self->run->top, item->name, &self->options->hooks, error);
        if (code == CKPTD_ERR_INTERRUPTED || (among_chosen && catalog_failure_may_pass(code))) {
            return code;
        }
        *whole = code == CKPTD_OK ? item : NULL;
    }
    return CKPTD_OK;
}

/* A renamed checkpoint counts only in a run, and not in any folder that it happens to lie in. */
static ckptd_code check_one_stays(deleter *self, ckptd_error *error)
{
    const catalog *list = &self->run->list;
    bool resumable = false;
    for (size_t i = 0; i < self->chosen->count; i++) {
        resumable |= self->chosen->items[i]->membership == list->resumable;
    }
    if (self->chosen->count == 0 || (!resumable && !list->id_is_stored)) {
        return CKPTD_OK;
    }
    const catalog_item *whole = NULL;
    TRY(find_whole(self, false, resumable, &whole, error));
    self->needs_survivor = resumable && whole != NULL;
    if (whole != NULL) {
        return CKPTD_OK;
    }
    TRY(find_whole(self, true, resumable, &whole, error));
    if (whole == NULL) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_INVALID,
                     "%s/%s is the last whole checkpoint of its run: " HOW_TO_FORCE,
                     self->run->top.path, whole->name);
}

/* Removes those of `links` that are labels of the chosen, and warns of the other kind. */
static ckptd_code drop_labels(const deleter *self, const label_list *links, bool warns,
                              ckptd_error *error)
{
    const folder *run = &self->run->top;
    for (size_t i = 0; i < links->count; i++) {
        const label *link = &links->items[i];
        const char *kept = kept_by(self, link);
        if (kept != NULL && link->is_label && !is_chosen(self, link->name)) {
            /* It may point ahead, at the default name that its checkpoint was about to get. */
            const short_name ahead =
                catalog_item_default_name(catalog_find(&self->run->list, kept));
            TRY(labelling_drop(run, link->name, link->target, error));
            if (catalog_find(&self->run->list, ahead.text) == NULL) {
                TRY(labelling_drop(run, link->name, ahead.text, error));
            }
        } else if (kept != NULL && !link->is_label && warns) {
            hooks_warn(&self->options->hooks, "the link %s/%s, which led to %s, is left as it is",
                       run->path, link->name, kept);
        }
    }
    return folder_sync(run, error);
}

/* The listing may be older than the folder, which a job may have given a newer save. */
static ckptd_code hide_item(const folder *run, catalog_item *item, short_name *hidden,
                            ckptd_error *error)
{
    if (item->status == CKPTD_OK && !item->is_link) {
        folder opened;
        TRY(catalog_item_open(run, item, &opened, error));
        folder_close(&opened);
    }
    return scratch_discard(run, item->name, hidden, error);
}

/* For one that is no longer where it was listed. It is fine if a job has pruned it, as that may
 * follow from the loss of its labels. */
static ckptd_code check_pruned(const folder *run, const catalog_item *item, ckptd_error *error)
{
    catalog now = {0};
    lookup_await_names(run);
    ckptd_code code = catalog_refresh(run, &now, error);
    const catalog_item *moved = catalog_find_save(&now, &item->root.meta);
    if (code == CKPTD_OK && moved != NULL) {
        code = error_set(error, CKPTD_ERR_NOT_FOUND, "%s/%s has become %s meanwhile, and stays",
                         run->path, item->name, moved->name);
    }
    catalog_free(&now);
    return code;
}

static ckptd_code hide_chosen(deleter *self, ckptd_error *error)
{
    const folder *run = &self->run->top;
    for (size_t i = 0; i < self->chosen->count; i++) {
        if (!array_push(&self->hidden, (short_name){""})) {
            return error_no_memory(error);
        }
        ckptd_code code = hide_item(run, self->chosen->items[i], &self->hidden.items[i], error);
        if (code == CKPTD_ERR_NOT_FOUND) {
            code = check_pruned(run, self->chosen->items[i], error);
        }
        TRY(code);
    }
    return CKPTD_OK;
}

static ckptd_code look_again(const deleter *self, ckptd_error *error)
{
    const folder *run = &self->run->top;
    catalog now = {0};
    ckptd_code code = catalog_refresh(run, &now, error);
    bool has_survivor = false;
    for (size_t i = 0; i < now.count; i++) {
        has_survivor |= now.items[i]->status == CKPTD_OK &&
                        now.items[i]->membership == self->run->list.resumable;
    }
    /* A name that a job has given to a newer save is no longer one of the chosen. */
    label_list links = {0};
    for (size_t i = 0; code == CKPTD_OK && i < now.links.count; i++) {
        const label *link = &now.links.items[i];
        if (link->is_label && catalog_find(&now, link->target) == NULL &&
            !array_push(&links, *link)) {
            code = error_no_memory(error);
        }
    }
    if (code == CKPTD_OK && self->needs_survivor && !has_survivor) {
        code = error_set(error, CKPTD_ERR_INVALID,
                         "the other checkpoints of %s were removed meanwhile", run->path);
    }
    if (code == CKPTD_OK && !self->options->force) {
        code = check_not_kept(self, &links, error);
    }
    if (code == CKPTD_OK && links.count > 0) {
        code = drop_labels(self, &links, false, error);
    }
    free(links.items);
    catalog_free(&now);
    return code;
}

/* Where that checkpoint lies now, or NULL. */
static const catalog_item *find_again(const catalog *now, const catalog_item *item)
{
    const catalog_item *same_name = catalog_find(now, item->name);
    if (item->status != CKPTD_OK ||
        (same_name != NULL && meta_is_same_save(&same_name->root.meta, &item->root.meta))) {
        return same_name;
    }
    return catalog_find_save(now, &item->root.meta);
}

/* A folder takes its default name if another has taken its own. */
static void put_back(const deleter *self)
{
    const folder *run = &self->run->top;
    ckptd_error ignored;
    for (size_t i = 0; i < self->hidden.count; i++) {
        const catalog_item *item = self->chosen->items[i];
        const char *hidden = self->hidden.items[i].text;
        if (hidden[0] != '\0' && folder_rename(run, hidden, item->name, &ignored) != CKPTD_OK) {
            folder_rename(run, hidden, catalog_item_default_name(item).text, &ignored);
        }
    }
    const catalog *then = &self->run->list;
    catalog now = {0};
    catalog_refresh(run, &now, &ignored);
    for (size_t i = 0; i < then->links.count; i++) {
        const label *link = &then->links.items[i];
        const char *kept = link->is_label ? kept_by(self, link) : NULL;
        const catalog_item *item = kept != NULL ? find_again(&now, catalog_find(then, kept)) : NULL;
        if (item != NULL) {
            labelling_restore(run, link->name, item->name);
        }
    }
    catalog_free(&now);
    folder_sync(run, &ignored);
}

static ckptd_code carry_out(deleter *self, ckptd_error *error)
{
    const folder *run = &self->run->top;
    TRY(hooks_check(&self->options->hooks, error));
    if (drop_labels(self, &self->run->list.links, true, error) != CKPTD_OK ||
        hide_chosen(self, error) != CKPTD_OK || look_again(self, error) != CKPTD_OK) {
        put_back(self);
        return error_code(error);
    }
    for (size_t i = 0; i < self->dangling.count; i++) {
        TRY(labelling_drop(run, self->dangling.items[i], NULL, error));
        hooks_warn(&self->options->hooks, "%s/%s led nowhere, so only the label is removed",
                   run->path, self->dangling.items[i]);
    }
    for (size_t i = 0; i < self->chosen->count; i++) {
        if (self->chosen->items[i]->is_link) {
            hooks_warn(&self->options->hooks, "%s/%s was a link, and what it led to stays",
                       run->path, self->chosen->items[i]->name);
        }
    }
    TRY(folder_sync(run, error));
    if (scratch_sweep(run, error) != CKPTD_OK) {
        hooks_warn(&self->options->hooks, "not all of the space is free: %s", error->message);
    }
    return CKPTD_OK;
}

static ckptd_code choose_and_check(deleter *self, ckptd_error *error)
{
    const ckptd_delete_options *options = self->options;
    if (options->has_step) {
        TRY(choose_step(self, error));
    }
    for (size_t i = 0; i < options->name_count; i++) {
        TRY(choose_name(self, options->names[i], error));
    }
    if (options->force) {
        return CKPTD_OK;
    }
    TRY(check_not_kept(self, &self->run->list.links, error));
    return check_one_stays(self, error);
}

static ckptd_code delete_in(const char *path, const ckptd_delete_options *options, source *run,
                            catalog_items *deleted, ckptd_error *error)
{
    ckptd_code code = lookup_open_run(path, run, error);
    if (code != CKPTD_OK) {
        return code == CKPTD_ERR_NOT_FOUND && options->force ? CKPTD_OK : code;
    }
    deleter self = {.options = options, .run = run, .chosen = deleted};
    code = choose_and_check(&self, error);
    if (code == CKPTD_OK && !options->dry_run) {
        code = carry_out(&self, error);
    }
    if (code != CKPTD_OK && (options->name_count > 1 || deleted->count > 1)) {
        error_format_prefix(error, "nothing was removed");
    }
    free((void *)self.dangling.items);
    free(self.hidden.items);
    return code;
}

ckptd_code deletion_run(const char *path, const ckptd_delete_options *options, source *run,
                        catalog_items *deleted, ckptd_error *error)
{
    *run = (source){.top.fd = -1};
    *deleted = (catalog_items){0};
    if (options->name_count > 0 && (options->names == NULL || options->has_step)) {
        return error_set(error, CKPTD_ERR_INVALID, "give either names or a step");
    }
    if (options->name_count > 0 || options->has_step) {
        return delete_in(path, options, run, deleted, error);
    }
    split_path split;
    TRY(lookup_split(path, &split, error));
    const char *name = split.name.text;
    ckptd_delete_options named = *options;
    named.names = &name;
    named.name_count = 1;
    return delete_in(split.parent, &named, run, deleted, error);
}
