/* A job may prune the checkpoint, or give its name to a newer one, while it is being labelled.
 * Pruning looks for links after it has moved a checkpoint away, and this looks for the checkpoint
 * after it has made a link, so one of the two always sees the other:
 *
 *     pin the checkpoint with a hidden link -> check it -> set the label -> check the label
 *     -> sync -> remove the pin
 *
 * The pin comes first so that a label is not moved off its old checkpoint for one that is gone. If
 * a check finds that the checkpoint has a new name, all is done again with that one. */
#include "client/lib/edit/labelling.h"

#include <stdio.h>
#include <string.h>

#include "client/lib/edit/lookup.h"
#include "common/repo/scratch.h"
#include "common/repo/work_folder.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"

/* Pruning may have moved the checkpoint away, and be about to bring it back. */
enum { MAX_ATTEMPTS = 20, RETRY_MS = 25 };

/* Which save is meant. It outlasts the listing. */
static save_meta identity_of(const catalog_item *item)
{
    save_meta meta = item->root.meta;
    meta.metric_count = 0;
    meta.label_count = 0;
    meta.name = NULL;
    meta.second_name = NULL;
    meta.retention = (retention_policy){0};
    return meta;
}

static ckptd_code check_leads_to(const folder *run, const char *name, const save_meta *wanted,
                                 ckptd_error *error)
{
    folder opened;
    manifest found;
    TRY(folder_follow(run, name, &opened, error));
    const ckptd_code code = manifest_read(posix_store(&opened), &found, error);
    folder_close(&opened);
    if (code != CKPTD_OK && code != CKPTD_ERR_DAMAGED) {
        return code;
    }
    const bool is_same = code == CKPTD_OK && meta_is_same_save(&found.meta, wanted);
    if (code == CKPTD_OK) {
        manifest_free(&found);
    }
    return is_same ? CKPTD_OK : error_set(error, CKPTD_ERR_NOT_FOUND, "%s has changed", name);
}

/* CKPTD_ERR_NOT_FOUND if nothing has that name. */
static ckptd_code require_label(const folder *run, const char *name, ckptd_error *error)
{
    bool is_label = false;
    TRY(label_probe(run, name, &is_label, error));
    if (!is_label) {
        return error_set(error, CKPTD_ERR_INVALID, "%s/%s is not a label, so it is left alone",
                         run->path, name);
    }
    return CKPTD_OK;
}

typedef struct labeller {
    source *run;
    const char *name;
    save_meta wanted;
    entry_name target;   /* what the checkpoint is called now */
    catalog_item *found; /* in the latest listing, or NULL */
    scratch work;
    bool has_linked;
} labeller;

static ckptd_code link_and_check(labeller *self, ckptd_error *error)
{
    const folder *run = &self->run->top;
    TRY(check_leads_to(run, self->target.text, &self->wanted, error));
    TRY(label_set(run, self->work.name.text, self->name, self->target.text, error));
    self->has_linked = true;
    lookup_await_names(run); /* a job that listed the links before this one does not move it */
    entry_name now;
    TRY(label_read(run, self->name, &now, error));
    return check_leads_to(run, now.text, &self->wanted, error);
}

/* The pin's target ends in "/.", so that it is no label, and no job moves it. Without symbolic
 * links there is no pin. */
static ckptd_code try_pinned(labeller *self, ckptd_error *error)
{
    const folder *run = &self->run->top;
    const short_name pin = scratch_pin_name();
    ckptd_code code = folder_make_link(run, pin.text, name_in(self->target.text, ".").text, error);
    if (code != CKPTD_OK && code != CKPTD_ERR_UNSUPPORTED) {
        return code;
    }
    code = link_and_check(self, error);
    ckptd_error ignored;
    folder_remove(run, pin.text, &ignored);
    return code;
}

/* The folder that holds that save now, by preference the one that held it before; or NULL. */
static catalog_item *find_again(const catalog *list, const char *name, const save_meta *wanted)
{
    catalog_item *item = catalog_find(list, name);
    if (item != NULL && meta_is_same_save(&item->root.meta, wanted)) {
        return item;
    }
    return catalog_find_save(list, wanted);
}

static ckptd_code link_while_it_moves(labeller *self, const ckptd_hooks *hooks, ckptd_error *error)
{
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        const ckptd_code code = try_pinned(self, error);
        if (code != CKPTD_OK && code != CKPTD_ERR_NOT_FOUND) {
            return code;
        }
        catalog_forget(&self->run->list, self->target.text);
        TRY(lookup_refresh(self->run, error));
        self->found = find_again(&self->run->list, self->target.text, &self->wanted);
        if (self->found != NULL && code == CKPTD_OK) {
            return CKPTD_OK;
        }
        if (self->found != NULL) {
            self->target = name_entry(self->found->name);
        } else {
            clock_sleep_ms(RETRY_MS);
        }
        TRY(hooks_check(hooks, error));
    }
    return error_set(error, CKPTD_ERR_NOT_FOUND, "%s/%s was removed before it could be labelled",
                     self->run->top.path, self->target.text);
}

/* Gives the label back to the checkpoint that had it, if that is still there. A job may have moved
 * the label or either checkpoint meanwhile. */
static void undo(const labeller *self, const char *earlier_name, const save_meta *earlier)
{
    const folder *run = &self->run->top;
    ckptd_error ignored;
    lookup_refresh(self->run, &ignored);
    const catalog_item *item = find_again(&self->run->list, earlier_name, earlier);
    if (item != NULL) {
        label_set(run, self->work.name.text, self->name, item->name, &ignored);
    } else {
        labelling_drop(run, self->name, NULL, &ignored);
    }
}

static ckptd_code set_label(labeller *self, const ckptd_hooks *hooks, ckptd_error *error)
{
    const folder *run = &self->run->top;
    ckptd_code code = require_label(run, self->name, error);
    if (code != CKPTD_OK && code != CKPTD_ERR_NOT_FOUND) {
        return code;
    }
    const catalog *list = &self->run->list;
    const entry_name earlier_name = name_entry(lookup_follow_labels(list, self->name));
    const catalog_item *holder = catalog_find(list, earlier_name.text);
    const save_meta earlier = holder != NULL ? identity_of(holder) : (save_meta){0};
    ckptd_error ignored;
    scratch_sweep(run, &ignored);
    code = scratch_begin(run, &self->work, error);
    if (code == CKPTD_OK) {
        code = link_while_it_moves(self, hooks, error);
    }
    if (code != CKPTD_OK && self->has_linked) {
        undo(self, earlier_name.text, &earlier);
    }
    scratch_end(&self->work);
    TRY(code);
    return folder_sync(run, error);
}

/* Opens the folder that holds the checkpoint at `path`. A link from outside a run is followed,
 * since only a label beside the checkpoint would keep it. */
static ckptd_code open_parent(const char *path, source *run, catalog_item **item,
                              ckptd_error *error)
{
    split_path split;
    TRY(lookup_split(path, &split, error));
    TRY(lookup_open_run(split.parent, run, error));
    *item = catalog_find(&run->list, lookup_follow_labels(&run->list, split.name.text));
    if (*item == NULL || ((*item)->is_link && (*item)->membership != CKPTD_MEMBER)) {
        char real[PATH_MAX];
        source_close(run);
        TRY(folder_resolve_path(path, real, error));
        TRY(lookup_split(real, &split, error));
        TRY(lookup_open_run(split.parent, run, error));
        *item = catalog_find(&run->list, split.name.text);
    }
    if (*item == NULL) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s is not among the checkpoints of %s", path,
                         split.parent);
    }
    if ((*item)->status != CKPTD_OK) {
        return error_set(error, (*item)->status, "%s", (*item)->problem);
    }
    return CKPTD_OK;
}

ckptd_code labelling_set(const char *path, const char *name, const ckptd_label_options *options,
                         source *run, catalog_item **labelled, ckptd_error *error)
{
    *run = (source){.top.fd = -1};
    TRY(meta_check_label(name, error));
    catalog_item *item = NULL;
    TRY(source_open(path, run, error));
    TRY(lookup_choose(run, options->has_step != 0, options->step, &options->hooks, &item, error));
    if (!run->is_run) {
        source_close(run);
        TRY(open_parent(path, run, &item, error));
    }
    labeller self = {
        .run = run, .name = name, .wanted = identity_of(item), .target = name_entry(item->name)};
    TRY(set_label(&self, &options->hooks, error));
    *labelled = self.found;
    return CKPTD_OK;
}

ckptd_code labelling_remove(const char *path, const char *name, ckptd_error *error)
{
    TRY(meta_check_file_name(name, "label", error));
    folder run;
    TRY(folder_open(path, &run, error));
    ckptd_code code = require_label(&run, name, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        error_format(error, code, "%s has no label '%s'", run.path, name);
    }
    if (code == CKPTD_OK) {
        code = labelling_drop(&run, name, NULL, error);
    }
    if (code == CKPTD_OK) {
        code = folder_sync(&run, error);
    }
    folder_close(&run);
    return code;
}

static bool points_at(const folder *run, const char *name, const char *target)
{
    entry_name found;
    ckptd_error ignored;
    return label_read(run, name, &found, &ignored) == CKPTD_OK && found.text[0] != '\0' &&
           (target == NULL || strcmp(found.text, target) == 0);
}

/* Sets a label that is a file, or removes it if `target` is NULL. */
static ckptd_code change_file(const folder *run, const char *name, const char *target,
                              ckptd_error *error)
{
    folder work;
    short_name path;
    TRY(work_folder_open(run, &work, &path, error));
    folder_close(&work);
    if (target == NULL) {
        return label_remove(run, path.text, name, error);
    }
    return label_set(run, path.text, name, target, error);
}

void labelling_restore(const folder *run, const char *name, const char *target)
{
    entry_name found;
    ckptd_error ignored;
    if (label_read(run, name, &found, &ignored) == CKPTD_ERR_NOT_FOUND &&
        folder_make_link(run, name, target, &ignored) == CKPTD_ERR_UNSUPPORTED) {
        change_file(run, name, target, &ignored);
    }
}

/* A job may give the name to a newer link or folder at any moment. So what bears it is moved aside,
 * and looked at there. */
ckptd_code labelling_drop(const folder *run, const char *name, const char *target,
                          ckptd_error *error)
{
    if (!points_at(run, name, target)) {
        return CKPTD_OK;
    }
    struct stat status;
    if (folder_stat(run, name, &status, error) == CKPTD_ERR_NOT_FOUND) {
        return change_file(run, name, NULL, error);
    }
    short_name hidden;
    const ckptd_code code = scratch_discard(run, name, &hidden, error);
    if (hidden.text[0] == '\0') {
        return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
    }
    if (points_at(run, hidden.text, target) ||
        folder_stat(run, hidden.text, &status, error) == CKPTD_ERR_NOT_FOUND) {
        return folder_remove(run, hidden.text, error);
    }
    return folder_rename(run, hidden.text, name, error);
}
