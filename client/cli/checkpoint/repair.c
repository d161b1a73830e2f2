/* The manifest is mended first, then the indexes, and then the files that those list. A file's twin
 * is any file beside it that an index lists with the same size and hash.
 *
 * The twin is copied, never linked, so that the run still has two copies. The copy is checked as it
 * is made, and takes the damaged file's place by a rename. The other checkpoints that shared the
 * damaged file then get links to it. No step needs a lock, or can make a checkpoint worse. */
#include "client/cli/checkpoint/repair.h"

#include "common/format/required_file.h"
#include "common/interop/lone_file.h"
#include "common/repo/integrity/damage.h"
#include "common/repo/integrity/twins.h"
#include "common/store/posix.h"

typedef struct mender {
    folder run;
    catalog list;
    catalog_item *item;
    folder checkpoint;
    cJSON *repairs;
    size_t mended_count;
} mender;

static bool is_fault(ckptd_code code)
{
    return code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_IO;
}

static cJSON *add_outcome(mender *self, const char *name, bool is_mended)
{
    cJSON *outcome = cJSON_CreateObject();
    cJSON_AddItemToArray(self->repairs, outcome);
    cJSON_AddStringToObject(outcome, "file", name);
    cJSON_AddBoolToObject(outcome, "mended", is_mended);
    self->mended_count += is_mended;
    return outcome;
}

/* Copies `donor`'s twin of the file. CKPTD_ERR_EMPTY if it has none that is intact. */
static ckptd_code take_twin(mender *self, catalog_item *donor, const listed_file *damaged,
                            ckptd_error *error)
{
    folder opened;
    if (catalog_item_open(&self->run, donor, &opened, error) != CKPTD_OK) {
        return CKPTD_ERR_EMPTY;
    }
    file_list files = {0};
    file_list_add_rank(&files, posix_store(&opened), &donor->root, damaged->rank, error);
    const listed_file *twin = file_list_find_record(&files, damaged->rank, &damaged->record);
    ckptd_code code = CKPTD_ERR_EMPTY;
    if (twin != NULL && listed_file_check(posix_store(&opened), twin, error) == CKPTD_OK) {
        code = twins_put_copy(&opened, twin->name, &twin->record, self->item, &self->checkpoint,
                              damaged->name, error);
    }
    if (code == CKPTD_OK) {
        cJSON_AddStringToObject(add_outcome(self, damaged->name, true), "source",
                                name_in(donor->name, twin->name).text);
    }
    file_list_free(&files);
    folder_close(&opened);
    return code == CKPTD_ERR_DAMAGED ? CKPTD_ERR_EMPTY : code; /* it may have been edited */
}

static ckptd_code pass_on_to(const mender *self, catalog_item *sharer, const char *own_name,
                             const char *name, const struct stat *damaged, ckptd_error *error)
{
    folder opened;
    TRY(catalog_item_open(&self->run, sharer, &opened, error));
    struct stat status;
    ckptd_code code = folder_stat(&opened, name, &status, error);
    if (code == CKPTD_OK && status.st_ino == damaged->st_ino) {
        code = twins_put_link(&self->checkpoint, own_name, sharer, &opened, name, error);
    }
    folder_close(&opened);
    return code;
}

static void pass_on(mender *self, const char *own_name, const struct stat *damaged)
{
    for (size_t i = 0; damaged->st_nlink > 1 && i < self->list.count; i++) {
        catalog_item *sharer = self->list.items[i];
        entry_name name;
        if (!twins_find_link(&self->run, sharer, damaged, own_name, &name)) {
            continue;
        }
        ckptd_error error;
        const ckptd_code code = pass_on_to(self, sharer, own_name, name.text, damaged, &error);
        const inner_path path = name_in(sharer->name, name.text);
        if (code == CKPTD_OK) {
            cJSON_AddStringToObject(add_outcome(self, path.text, true), "source",
                                    name_in(self->item->name, own_name).text);
        } else if (code != CKPTD_ERR_NOT_FOUND) {
            cJSON_AddStringToObject(add_outcome(self, path.text, false), "reason", error.message);
        }
    }
}

static void mend_file(mender *self, const listed_file *damaged)
{
    struct stat status;
    ckptd_error error;
    if (folder_stat(&self->checkpoint, damaged->name, &status, &error) != CKPTD_OK) {
        status = (struct stat){0};
    }
    ckptd_code code = CKPTD_ERR_EMPTY;
    for (size_t i = self->list.count; code == CKPTD_ERR_EMPTY && i-- > 0;) {
        catalog_item *donor = self->list.items[i];
        entry_name shared;
        if (donor != self->item &&
            !twins_find_link(&self->run, donor, &status, damaged->name, &shared)) {
            code = take_twin(self, donor, damaged, &error);
        }
    }
    if (code == CKPTD_OK) {
        pass_on(self, damaged->name, &status);
        return;
    }
    cJSON_AddStringToObject(add_outcome(self, damaged->name, false), "reason",
                            code == CKPTD_ERR_EMPTY ? "no checkpoint beside it has an intact copy"
                                                    : error.message);
}

static void mend_listed(mender *self, const manifest *root, bool indexes)
{
    const store objects = posix_store(&self->checkpoint);
    file_list files = {0};
    ckptd_error ignored;
    file_list_add_all(&files, objects, root, &ignored);
    for (size_t i = 0; i < files.count; i++) {
        const listed_file *listed = &files.items[i];
        if ((listed->kind == FILE_KIND_INDEX) == indexes &&
            is_fault(listed_file_check(objects, listed, &ignored))) {
            mend_file(self, listed);
        }
    }
    file_list_free(&files);
}

/* Nothing lists a manifest, so its record is made here. The caller has seen that it parses. */
static ckptd_code copy_manifest(mender *self, catalog_item *donor, ckptd_error *error)
{
    folder opened;
    TRY(catalog_item_open(&self->run, donor, &opened, error));
    store_object object;
    ckptd_code code = store_open(posix_store(&opened), NAME_MANIFEST, &object, error);
    char piece[4 * KIB];
    file_record record = {.size_bytes = object.size_bytes};
    if (code == CKPTD_OK) {
        code = required_file_hash(&object, &(file_pass){piece, .read_bytes = sizeof piece},
                                  &record.hash, error);
        store_close(&object);
    }
    if (code == CKPTD_OK) {
        code = twins_put_copy(&opened, NAME_MANIFEST, &record, self->item, &self->checkpoint,
                              NAME_MANIFEST, error);
    }
    folder_close(&opened);
    return code;
}

/* A folder of the same save is one whose manifest lists this folder's first index. */
static void mend_manifest(mender *self)
{
    ckptd_error error;
    for (size_t i = self->list.count; i-- > 0;) {
        catalog_item *donor = self->list.items[i];
        if (donor->status != CKPTD_OK || donor->step != self->item->step) {
            continue;
        }
        const short_name first = name_index(0);
        const listed_file index = {first.text, donor->root.indexes[0], 0, FILE_KIND_INDEX};
        if (listed_file_check(posix_store(&self->checkpoint), &index, &error) != CKPTD_OK) {
            continue;
        }
        const bool is_mended = copy_manifest(self, donor, &error) == CKPTD_OK;
        cJSON_AddStringToObject(
            add_outcome(self, NAME_MANIFEST, is_mended), is_mended ? "source" : "reason",
            is_mended ? name_in(donor->name, NAME_MANIFEST).text : error.message);
        return;
    }
    cJSON_AddStringToObject(add_outcome(self, NAME_MANIFEST, false), "reason",
                            "no other folder beside it holds the same save");
}

/* A repair that was interrupted may have left most of a pack. */
static void remove_drafts(const folder *checkpoint)
{
    folder_items children;
    ckptd_error ignored;
    if (folder_list(checkpoint, &children, &ignored) != CKPTD_OK) {
        return;
    }
    for (size_t i = 0; i < children.count; i++) {
        if (file_is_draft(children.items[i].name)) {
            folder_remove(checkpoint, children.items[i].name, &ignored);
        }
    }
    folder_items_free(&children);
}

/* With its manifest back, the checkpoint is listed anew. */
static ckptd_code read_item_again(mender *self, ckptd_error *error)
{
    const entry_name name = name_entry(self->item->name);
    TRY(catalog_refresh(&self->run, &self->list, error));
    self->item = catalog_find(&self->list, name.text);
    return self->item != NULL ? CKPTD_OK : CKPTD_ERR_NOT_FOUND;
}

static void mend_all(mender *self)
{
    remove_drafts(&self->checkpoint);
    const store objects = posix_store(&self->checkpoint);
    manifest root;
    ckptd_error ignored;
    ckptd_code code = manifest_read(objects, &root, &ignored);
    if (is_fault(code)) {
        mend_manifest(self);
        code = read_item_again(self, &ignored);
        if (code == CKPTD_OK) {
            code = manifest_read(objects, &root, &ignored);
        }
    }
    if (code == CKPTD_OK) {
        mend_listed(self, &root, true);
        mend_listed(self, &root, false);
        manifest_free(&root);
    }
}

static ckptd_code open_checkpoint(mender *self, const char *path, ckptd_error *error)
{
    entry_name name;
    TRY(damage_open_run_of(path, &self->run, &name, error));
    TRY(catalog_refresh(&self->run, &self->list, error));
    self->item = catalog_find(&self->list, name.text);
    if (self->item == NULL) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "it is not among the checkpoints of %s",
                         self->run.path);
    }
    return folder_open_in(&self->run, name.text, &self->checkpoint, error);
}

size_t repair_checkpoint(const char *path, cJSON *repairs)
{
    mender self = {.run.fd = -1, .checkpoint.fd = -1, .repairs = repairs};
    ckptd_error error;
    /* A job may replace it at any moment, and a mended copy would then displace a newer save. */
    if (lone_file_is_marked(path)) {
        cJSON_AddStringToObject(add_outcome(&self, path, false), "reason",
                                "it is a lone file; copy an intact one over it, if you have one");
    } else if (open_checkpoint(&self, path, &error) == CKPTD_OK) {
        mend_all(&self);
    } else {
        cJSON_AddStringToObject(add_outcome(&self, path, false), "reason", error.message);
    }
    folder_close(&self.checkpoint);
    catalog_free(&self.list);
    folder_close(&self.run);
    return self.mended_count;
}
