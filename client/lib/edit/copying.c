/* The steps:
 *
 *     copy into a hidden folder at the destination, synced -> see that the original is still there
 *     -> verify the copy -> rename it into its place -> sync
 *
 * Nothing is written to the original's run, so a job there may prune the original meanwhile. The
 * copy may then lack files that no manifest lists, and is thrown away even if it would verify. All
 * starts again if the path now means another checkpoint. */
#include "client/lib/edit/copying.h"

#include <stdio.h>
#include <string.h>

#include "client/lib/edit/destination.h"
#include "common/fs/tree_copy.h"
#include "common/repo/scratch.h"
#include "common/util/hooks.h"
#include "common/util/size.h"

enum { MAX_ATTEMPTS = 5 };

typedef struct copier {
    const ckptd_copy_options *options;
    const catalog_item *item;
    folder original;
    folder holder; /* the folder that it lies in */
    bool was_removed;
    bool is_verifying;
} copier;

/* One bar for the two passes: stored bytes are copied, and raw bytes are verified. */
static void pass_on_progress(void *user, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)total_bytes;
    const copier *self = user;
    const ckptd_hooks *hooks = &self->options->hooks;
    const index_totals *totals = &self->item->root.totals;
    const uint64_t done = self->is_verifying
                              ? totals->stored_bytes + size_min(done_bytes, totals->raw_bytes)
                              : size_min(done_bytes, totals->stored_bytes);
    if (hooks->progress != NULL) {
        hooks->progress(hooks->user, done, totals->stored_bytes + totals->raw_bytes);
    }
}

static void pass_on_warning(void *user, const char *message)
{
    hooks_warn(&((const copier *)user)->options->hooks, "%s", message);
}

static int pass_on_interruption(void *user)
{
    ckptd_error ignored;
    return hooks_check(&((const copier *)user)->options->hooks, &ignored) != CKPTD_OK;
}

static bool bears_name(const copier *self, const char *name)
{
    struct stat then;
    struct stat now;
    ckptd_error ignored;
    return folder_stat(&self->original, "", &then, &ignored) == CKPTD_OK &&
           folder_stat(&self->holder, name, &now, &ignored) == CKPTD_OK &&
           now.st_ino == then.st_ino;
}

/* A checkpoint is moved out of sight before any of its files is deleted. */
static ckptd_code check_still_there(copier *self, const char *name, ckptd_error *error)
{
    const catalog_item *item = self->item;
    self->was_removed = !bears_name(self, name) &&
                        !bears_name(self, catalog_item_default_name(item).text) &&
                        !(item->root.meta.name != NULL && bears_name(self, item->root.meta.name));
    self->was_removed |= catalog_item_was_replaced(item, &self->original);
    if (self->was_removed) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s was removed while it was being copied",
                         self->original.path);
    }
    return CKPTD_OK;
}

static ckptd_code fill(copier *self, const char *name, scratch *work, const char *copy_name,
                       ckptd_error *error)
{
    const ckptd_hooks hooks = {pass_on_warning, pass_on_interruption, pass_on_progress, self};
    struct stat status;
    TRY(folder_stat(&self->original, "", &status, error));
    work->opened.mode = (status.st_mode & 0777) | S_IRWXU; /* what is private stays so */
    const ckptd_code copied = tree_copy(&self->original, &work->opened, copy_name, &hooks, error);
    if (copied != CKPTD_ERR_INTERRUPTED) {
        TRY(check_still_there(self, name, error));
    }
    TRY(copied);
    self->is_verifying = true;
    const ckptd_code code = lookup_verify(&work->opened, copy_name, &hooks, error);
    if (code != CKPTD_ERR_DAMAGED) {
        return code;
    }
    ckptd_error cause;
    if (lookup_verify(&self->holder, name, &hooks, &cause) == CKPTD_ERR_DAMAGED) {
        *error = cause;
        return error_prefix(error, "nothing was copied");
    }
    return error_prefix(error, "the copy did not read back as it was written");
}

static ckptd_code copy_to(copier *self, const char *name, const destination *place,
                          ckptd_error *error)
{
    const char *copy_name = place->path.name.text;
    ckptd_error ignored;
    scratch_sweep(&place->parent, &ignored);
    scratch work;
    ckptd_code code = scratch_begin(&place->parent, &work, error);
    if (code == CKPTD_OK) {
        code = fill(self, name, &work, copy_name, error);
    }
    if (code == CKPTD_OK) {
        code = hooks_check(&self->options->hooks, error);
    }
    if (code == CKPTD_OK) {
        code = destination_publish(place, name_in(work.name.text, copy_name).text,
                                   &self->options->hooks, error);
    }
    scratch_end(&work);
    return code;
}

/* Opens the original where it really lies, behind any label or link. */
static ckptd_code open_original(copier *self, const source *from, catalog_item *item,
                                split_path *real, ckptd_error *error)
{
    char resolved[PATH_MAX];
    TRY(source_open_item(from, item, &self->original, error));
    TRY(folder_resolve_path(self->original.path, resolved, error));
    TRY(lookup_split(resolved, real, error));
    return folder_open(real->parent, &self->holder, error);
}

static ckptd_code copy_item(copier *self, const source *from, catalog_item *item,
                            const char *target, split_path *made, ckptd_error *error)
{
    self->item = item;
    split_path real;
    ckptd_code code = open_original(self, from, item, &real, error);
    if (code != CKPTD_OK) {
        self->was_removed = code == CKPTD_ERR_NOT_FOUND;
        return code;
    }
    destination place;
    code = destination_open(target, item->name, &self->original, self->options->force != 0, &place,
                            error);
    if (code == CKPTD_OK) {
        code = copy_to(self, real.name.text, &place, error);
    }
    *made = place.path;
    destination_close(&place);
    return code;
}

ckptd_code copying_run(const char *path, const char *target, const ckptd_copy_options *options,
                       split_path *made, ckptd_error *error)
{
    ckptd_error removal = {0};
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        copier self = {.options = options, .original.fd = -1, .holder.fd = -1};
        source from;
        catalog_item *item = NULL;
        ckptd_code code = source_open(path, &from, error);
        if (code == CKPTD_OK) {
            code = lookup_choose(&from, options->has_step != 0, options->step, &options->hooks,
                                 &item, error);
        }
        if (code != CKPTD_OK && attempt > 0) {
            source_close(&from);
            break;
        }
        if (code == CKPTD_OK && attempt > 0) {
            hooks_warn(&options->hooks, "%s. Copying '%s' instead", removal.message, item->name);
        }
        if (code == CKPTD_OK) {
            code = copy_item(&self, &from, item, target, made, error);
        }
        folder_close(&self.holder);
        folder_close(&self.original);
        source_close(&from);
        if (!self.was_removed) {
            return code;
        }
        removal = *error;
    }
    *error = removal;
    return error_suffix(error, ". A label keeps a checkpoint from being pruned");
}
