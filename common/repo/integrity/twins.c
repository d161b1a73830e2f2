/* A file is put into a checkpoint as a draft in that folder, and renamed through the folder's
 * descriptor. So it cannot land in another checkpoint that has taken the name meanwhile. A crash
 * leaves at most the draft, which readers ignore. */
#include "common/repo/integrity/twins.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/format/required_file.h"
#include "common/fs/tree_copy.h"
#include "common/store/posix.h"
#include "common/util/hooks.h"
#include "common/util/pages.h"

#define COPY_BYTES (4 * MIB)

/* How many of the checkpoints that leave are searched for twins. */
enum { MAX_DONORS = 4 };

static bool is_file(const folder *parent, const char *name, const struct stat *status)
{
    struct stat found;
    ckptd_error ignored;
    return folder_stat(parent, name, &found, &ignored) == CKPTD_OK &&
           found.st_ino == status->st_ino && found.st_dev == status->st_dev;
}

bool twins_find_link(const folder *run, const catalog_item *item, const struct stat *status,
                     const char *hint, entry_name *name)
{
    *name = name_entry(hint);
    if (is_file(run, name_in(item->name, hint).text, status)) {
        return true;
    }
    /* A pack's number may differ from one checkpoint to the next, but its rank does not. */
    const size_t rank_bytes = strlen(name_index(0).text) - strlen(".jsonl");
    folder checkpoint;
    folder_items children;
    ckptd_error ignored;
    if (folder_open_in(run, item->name, &checkpoint, &ignored) != CKPTD_OK) {
        return false;
    }
    bool is_found = false;
    if (folder_list(&checkpoint, &children, &ignored) == CKPTD_OK) {
        for (size_t i = 0; !is_found && i < children.count; i++) {
            *name = name_entry(children.items[i].name);
            is_found = strncmp(name->text, hint, rank_bytes) == 0 &&
                       is_file(&checkpoint, name->text, status);
        }
        folder_items_free(&children);
    }
    folder_close(&checkpoint);
    return is_found;
}

typedef struct copier {
    const file *copy;
    void (*pace)(void *context, size_t size_bytes);
    void *context;
} copier;

/* Whole blocks are written, for a copy that is open for direct I/O. */
static ckptd_code write_piece(void *context, const char *bytes, size_t size_bytes, uint64_t offset,
                              ckptd_error *error)
{
    const copier *self = context;
    if (self->pace != NULL) {
        self->pace(self->context, size_bytes);
    }
    return file_write(self->copy, bytes, size_round_up(size_bytes, file_alignment()), offset,
                      error);
}

ckptd_code twins_copy(const folder *from, const char *name, const file_record *record, file *copy,
                      void (*pace)(void *context, size_t size_bytes), void *context,
                      ckptd_error *error)
{
    copier self = {copy, pace, context};
    const file_pass pass = {.buffer = pages_allocate(COPY_BYTES),
                            .read_bytes = COPY_BYTES,
                            .bypasses_cache = true,
                            .on_read = write_piece,
                            .context = &self};
    if (pass.buffer == NULL) {
        file_close(copy);
        return error_no_memory(error);
    }
    const ckptd_code code = required_file_check(posix_store(from), name, record, &pass, error);
    munmap(pass.buffer, COPY_BYTES);
    if (code != CKPTD_OK || file_truncate(copy, record->size_bytes, error) != CKPTD_OK) {
        file_close(copy);
        return error_code(error);
    }
    return file_finish(copy, error);
}

/* A capture's file may lie in a subfolder, which may have been lost with it. */
static ckptd_code rename_draft(const folder *to, const char *draft, const char *path,
                               ckptd_error *error)
{
    if (strchr(path, '/') == NULL) {
        return folder_rename(to, draft, path, error);
    }
    struct stat status;
    TRY(folder_stat(to, "", &status, error));
    folder top = *to;
    top.mode = status.st_mode & 0777;
    folder parent;
    const char *name = NULL;
    TRY(tree_make_parents(&top, path, &parent, &name, error));
    ckptd_code code = folder_rename(to, draft, path, error);
    if (code == CKPTD_OK) {
        code = folder_sync(&parent, error);
    }
    folder_close(&parent);
    return code;
}

/* A rename leaves the draft if both names are of one file, so it is always removed. */
static ckptd_code settle_draft(ckptd_code code, const catalog_item *holder, const folder *to,
                               const char *draft, const char *name, ckptd_error *error)
{
    if (code == CKPTD_OK && catalog_item_was_replaced(holder, to)) {
        code = error_set(error, CKPTD_ERR_NOT_FOUND, "%s was removed meanwhile", to->path);
    }
    if (code == CKPTD_OK) {
        code = rename_draft(to, draft, name, error);
    }
    ckptd_error ignored;
    folder_remove(to, draft, &ignored);
    TRY(code);
    return folder_sync(to, error);
}

/* A checkpoint's owner may not be able to read a file that another user, such as root, has made. */
static ckptd_code check_owner(const folder *checkpoint, const char *name, ckptd_error *error)
{
    struct stat parent;
    struct stat made;
    TRY(folder_stat(checkpoint, "", &parent, error));
    TRY(folder_stat(checkpoint, name, &made, error));
    if (made.st_uid == parent.st_uid || (made.st_mode & S_IROTH) != 0) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_DENIED,
                     "%s belongs to user %u, who could not read a copy of yours: do this as that "
                     "user",
                     checkpoint->path, parent.st_uid);
}

ckptd_code twins_put_copy(const folder *from, const char *name, const file_record *record,
                          const catalog_item *holder, const folder *to, const char *new_name,
                          ckptd_error *error)
{
    struct stat status;
    TRY(folder_stat(from, name, &status, error));
    folder target = *to;
    target.mode = status.st_mode & 0777;
    file draft;
    TRY(file_create_draft(&target, &draft, error));
    ckptd_code code = check_owner(to, draft.name, error);
    if (code == CKPTD_OK) {
        code = twins_copy(from, name, record, &draft, NULL, NULL, error);
    }
    file_close(&draft);
    return settle_draft(code, holder, to, draft.name, new_name, error);
}

ckptd_code twins_put_link(const folder *from, const char *name, const catalog_item *holder,
                          const folder *to, const char *new_name, ckptd_error *error)
{
    file draft;
    TRY(file_create_draft(to, &draft, error)); /* only for its fresh name */
    file_close(&draft);
    const entry_name draft_name = name_entry(draft.name);
    TRY(folder_remove(to, draft_name.text, error));
    const int number = folder_hard_link(from, name, to, draft_name.text);
    ckptd_code code = CKPTD_OK;
    uint64_t size_bytes = 0;
    if (number != 0) {
        code = error_errno(error, number, "linking %s/%s into %s", from->path, name, to->path);
    } else if (file_open(to, draft_name.text, &draft, &size_bytes, error) != CKPTD_OK ||
               file_finish(&draft, error) != CKPTD_OK) {
        code = error_code(error);
    }
    return settle_draft(code, holder, to, draft_name.text, new_name, error);
}

/* ---- Keeping the checkpoints that stay apart ---- */

/* A checkpoint, opened and listed. */
typedef struct listed_checkpoint {
    folder opened;
    file_list files;
} listed_checkpoint;

typedef struct separator {
    const folder *run;
    catalog_items staying; /* newest first */
    const catalog_items *leaving;
    const ckptd_hooks *hooks;
    listed_checkpoint newest; /* it and the donors are read when a shared file is first found */
    listed_checkpoint donors[MAX_DONORS];
    size_t donor_count;
} separator;

static void close_listed(listed_checkpoint *self)
{
    folder_close(&self->opened);
    file_list_free(&self->files);
}

static ckptd_code open_listed(listed_checkpoint *self, const folder *run, catalog_item *item,
                              ckptd_error *error)
{
    TRY(catalog_item_open(run, item, &self->opened, error));
    if (file_list_add_all(&self->files, posix_store(&self->opened), &item->root, error) !=
        CKPTD_OK) {
        close_listed(self);
        return error_code(error);
    }
    return CKPTD_OK;
}

static ckptd_code open_newest_and_donors(separator *self, ckptd_error *error)
{
    TRY(open_listed(&self->newest, self->run, self->staying.items[0], error));
    ckptd_error ignored;
    for (size_t i = self->leaving->count; self->donor_count < MAX_DONORS && i-- > 0;) {
        catalog_item *item = self->leaving->items[i];
        if (!item->is_damaged &&
            open_listed(&self->donors[self->donor_count], self->run, item, &ignored) == CKPTD_OK) {
            self->donor_count++;
        }
    }
    return CKPTD_OK;
}

/* The twin is read first: it must not bring damage into the newest checkpoint. */
static bool take_twin(const separator *self, const listed_checkpoint *donor,
                      const listed_file *shared, const struct stat *status)
{
    const listed_file *twin = file_list_find_record(&donor->files, shared->rank, &shared->record);
    ckptd_error ignored;
    return twin != NULL && !is_file(&donor->opened, twin->name, status) &&
           listed_file_check(posix_store(&donor->opened), twin, &ignored) == CKPTD_OK &&
           twins_put_link(&donor->opened, twin->name, self->staying.items[0], &self->newest.opened,
                          shared->name, &ignored) == CKPTD_OK;
}

static ckptd_code separate_if_shared(separator *self, const char *name, ckptd_error *error)
{
    struct stat status;
    TRY(folder_stat(self->run, name_in(self->staying.items[0]->name, name).text, &status, error));
    if (!S_ISREG(status.st_mode) || status.st_nlink < self->staying.count) {
        return CKPTD_OK;
    }
    for (size_t i = 1; i < self->staying.count; i++) {
        entry_name other;
        if (!twins_find_link(self->run, self->staying.items[i], &status, name, &other)) {
            return CKPTD_OK;
        }
    }
    if (self->newest.opened.fd < 0) {
        TRY(open_newest_and_donors(self, error));
    }
    const listed_file *shared = file_list_find_name(&self->newest.files, name);
    if (shared == NULL || shared->kind != FILE_KIND_PACK) {
        return CKPTD_OK;
    }
    if (self->hooks->progress != NULL) {
        self->hooks->progress(self->hooks->user, 0, 0); /* a sign of life for each pack */
    }
    for (size_t i = 0; i < self->donor_count; i++) {
        if (take_twin(self, &self->donors[i], shared, &status)) {
            return CKPTD_OK;
        }
    }
    const folder *newest = &self->newest.opened;
    return twins_put_copy(newest, name, &shared->record, self->staying.items[0], newest, name,
                          error);
}

static ckptd_code separate_all(separator *self, ckptd_error *error)
{
    folder newest;
    TRY(folder_open_in(self->run, self->staying.items[0]->name, &newest, error));
    folder_items children;
    ckptd_code code = folder_list(&newest, &children, error);
    folder_close(&newest);
    TRY(code);
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        if (strstr(children.items[i].name, ".pack") != NULL) {
            code = separate_if_shared(self, children.items[i].name, error);
        }
    }
    folder_items_free(&children);
    return code;
}

static bool is_among(const catalog_item *item, const catalog_items *items)
{
    for (size_t i = 0; i < items->count; i++) {
        if (items->items[i] == item) {
            return true;
        }
    }
    return false;
}

void twins_keep_apart(const folder *run, const catalog *list, uint64_t lineage,
                      const catalog_items *leaving, const ckptd_hooks *hooks)
{
    ckptd_error error;
    separator self = {.run = run, .leaving = leaving, .hooks = hooks, .newest.opened.fd = -1};
    ckptd_code code = CKPTD_OK;
    for (size_t i = list->count; code == CKPTD_OK && i-- > 0;) {
        catalog_item *item = list->items[i];
        const catalog_item *stand_in = item->duplicate_of;
        if (catalog_item_is_sound_member(item) && !item->is_link && !item->is_damaged &&
            item->root.meta.lineage == lineage && !is_among(item, leaving) &&
            (stand_in == NULL || is_among(stand_in, leaving)) && !array_push(&self.staying, item)) {
            code = error_no_memory(&error);
        }
    }
    if (code == CKPTD_OK && self.staying.count > 1) {
        code = separate_all(&self, &error);
    }
    close_listed(&self.newest);
    for (size_t i = 0; i < self.donor_count; i++) {
        close_listed(&self.donors[i]);
    }
    free((void *)self.staying.items);
    if (code != CKPTD_OK && code != CKPTD_ERR_NOT_FOUND) {
        hooks_warn(hooks, "the checkpoints that are kept may all share a file: %s", error.message);
    }
}
