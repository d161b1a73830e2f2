/* A record is a small file in NAME_DAMAGE. It names a checkpoint, by its folder and its save, and
 * one file of that, and has the stamp that the file had when it was read.
 *
 * A record stands while the stamp does. A stamp that differs proves nothing: the file may have been
 * mended or replaced, but also copied with the run, or given another link. So the file is then read
 * again and compared with what its checkpoint lists, and that decides. A checkpoint that has been
 * renamed is found by its save, and the records of one that has gone are dropped.
 *
 * Writers do not lock. Each record is replaced in one step, and one that is written late or
 * wrongly is put right by the next review. */
#include "common/repo/integrity/damage.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/repo/integrity/twins.h"
#include "common/repo/marker_file.h"
#include "common/store/posix.h"
#include "common/util/clock.h"

/* A save that was under way as the damage was found may have linked the file since. */
enum { RECENT_CHECKPOINTS = 3 };

enum { ABANDONED_S = 600 };

typedef struct reviewer {
    const folder *run;
    catalog *list;
    bool tidies;
    const char *doubted; /* the checkpoint whose files are read whatever their stamps; or NULL */
    damaged_files *found;
} reviewer;

static bool is_fault(ckptd_code code)
{
    return code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_IO;
}

static bool holds(const folder *parent, const char *name)
{
    struct stat status;
    ckptd_error ignored;
    return folder_stat(parent, name, &status, &ignored) != CKPTD_ERR_NOT_FOUND;
}

static file_stamp stamp_of(const struct stat *status)
{
    return (file_stamp){status->st_ino, (uint64_t)status->st_size,
                        (uint64_t)status->st_ctim.tv_sec * NS_PER_S +
                            (uint64_t)status->st_ctim.tv_nsec};
}

/* *status is zeroed if the file cannot be seen. */
static damaged_file look_at(const folder *run, catalog_item *item, const char *name,
                            struct stat *status)
{
    ckptd_error ignored;
    if (folder_stat(run, name_in(item->name, name).text, status, &ignored) != CKPTD_OK) {
        *status = (struct stat){0};
    }
    return (damaged_file){item, name_entry(name), stamp_of(status)};
}

/* The numbers may be too large for JSON. */
static short_name stamp_text(file_stamp stamp)
{
    short_name out;
    snprintf(out.text, sizeof out.text, "%" PRIu64 "-%" PRIu64 "-%" PRIu64, stamp.inode,
             stamp.size_bytes, stamp.changed_ns);
    return out;
}

/* Empty if nothing says which save it is. */
static short_name save_text(const catalog_item *item)
{
    const save_meta *meta = &item->root.meta;
    short_name out = {""};
    if (catalog_item_has_meta(item)) {
        snprintf(out.text, sizeof out.text, "%s-%" PRIu64, meta->writer.text, meta->sequence);
    }
    return out;
}

static hash_text record_name(const damaged_file *which)
{
    const inner_path path = name_in(which->item->name, which->name.text);
    return hash_to_text(hash_bytes(path.text, strlen(path.text)));
}

/* The second try is for a review that removes the empty folder just then. */
static void write_record(const folder *run, const damaged_file *which)
{
    struct stat status;
    ckptd_error ignored;
    if (folder_stat(run, which->item->name, &status, &ignored) != CKPTD_OK) {
        return;
    }
    folder parent = *run;
    parent.mode = status.st_mode & (S_ISDIR(status.st_mode) ? 0777 : 0755);
    ckptd_code code = CKPTD_ERR_NOT_FOUND;
    for (int tries = 0; code == CKPTD_ERR_NOT_FOUND && tries < 2; tries++) {
        folder records;
        code = folder_make_in(&parent, NAME_DAMAGE, &records, NULL, &ignored);
        if (code == CKPTD_OK) {
            json_out out = json_begin();
            json_add_text(&out, out.root, "checkpoint", which->item->name);
            json_add_text(&out, out.root, "save", save_text(which->item).text);
            json_add_text(&out, out.root, "file", which->name.text);
            json_add_text(&out, out.root, "stamp", stamp_text(which->stamp).text);
            code = marker_file_write(&records, record_name(which).text, &out, &ignored);
            folder_close(&records);
        }
    }
}

static bool is_known(const reviewer *self, const damaged_file *which)
{
    for (size_t i = 0; which->item->is_damaged && i < self->found->count; i++) {
        const damaged_file *known = &self->found->items[i];
        if (known->item == which->item && strcmp(known->name.text, which->name.text) == 0) {
            return true;
        }
    }
    return false;
}

static ckptd_code add(const reviewer *self, const damaged_file *which, bool is_stored,
                      ckptd_error *error)
{
    if (is_known(self, which)) {
        return CKPTD_OK;
    }
    if (!is_stored && self->tidies) {
        write_record(self->run, which);
    }
    which->item->is_damaged = true;
    return array_push(self->found, *which) ? CKPTD_OK : error_no_memory(error);
}

/* Adds the file's other names in the newest `limit` checkpoints. */
static ckptd_code add_links(const reviewer *self, damaged_file first, size_t limit,
                            ckptd_error *error)
{
    struct stat status;
    look_at(self->run, first.item, first.name.text, &status);
    const catalog *list = self->list;
    nlink_t seen = 1;
    for (size_t i = 1; i <= size_min(limit, list->count) && seen < status.st_nlink; i++) {
        damaged_file link = {.item = list->items[list->count - i], .stamp = first.stamp};
        if (link.item != first.item && status.st_ino == first.stamp.inode &&
            twins_find_link(self->run, link.item, &status, first.name.text, &link.name)) {
            TRY(add(self, &link, false, error));
            seen++;
        }
    }
    return CKPTD_OK;
}

static ckptd_code check_in_folder(const folder *checkpoint, const char *name, ckptd_error *error)
{
    const store objects = posix_store(checkpoint);
    manifest root;
    TRY(manifest_read(objects, &root, error));
    file_list files = {0};
    ckptd_code code = file_list_add_all(&files, objects, &root, error);
    const listed_file *listed = file_list_find_name(&files, name);
    if (code == CKPTD_OK && listed != NULL) {
        code = listed_file_check(objects, listed, error);
    }
    file_list_free(&files);
    manifest_free(&root);
    return code;
}

/* Whether reading it shows no fault. What keeps it from being read clears nothing. */
static bool is_sound_now(const folder *run, const damaged_file *which)
{
    folder checkpoint;
    ckptd_error ignored;
    if (folder_follow(run, which->item->name, &checkpoint, &ignored) != CKPTD_OK) {
        return false;
    }
    const ckptd_code code = check_in_folder(&checkpoint, which->name.text, &ignored);
    folder_close(&checkpoint);
    return code == CKPTD_OK;
}

static bool has_stamp(const damaged_files *found, file_stamp stamp)
{
    for (size_t i = 0; stamp.inode != 0 && i < found->count; i++) {
        if (memcmp(&found->items[i].stamp, &stamp, sizeof stamp) == 0) {
            return true;
        }
    }
    return false;
}

/* Sets *stands if the record `stored`, as it is, says that this checkpoint's file is damaged. */
static ckptd_code judge(const reviewer *self, catalog_item *item, const char *name,
                        const char *stamp, const char *stored, bool *stands, ckptd_error *error)
{
    struct stat status;
    const damaged_file now = look_at(self->run, item, name, &status);
    const bool is_same = strcmp(stamp_text(now.stamp).text, stamp) == 0;
    const bool is_doubted = self->doubted != NULL && strcmp(item->name, self->doubted) == 0;
    const bool was_judged = has_stamp(self->found, now.stamp);
    const bool is_read = is_doubted || !(was_judged || (is_same && now.stamp.inode != 0));
    if (is_read && is_sound_now(self->run, &now)) {
        return CKPTD_OK;
    }
    const bool is_own_record = strcmp(record_name(&now).text, stored) == 0;
    *stands |= is_own_record;
    return add(self, &now, is_same && is_own_record, error);
}

static ckptd_code review_record(const reviewer *self, const cJSON *record, const char *stored,
                                bool *stands, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    const char *save = json_text(&in, record, "save");
    const char *name = json_text(&in, record, "file");
    const char *stamp = json_text(&in, record, "stamp");
    catalog_item *named = catalog_find(self->list, json_text(&in, record, "checkpoint"));
    if (in.code != CKPTD_OK || meta_check_file_name(name, "file", error) != CKPTD_OK) {
        return CKPTD_OK;
    }
    if (named != NULL) {
        TRY(judge(self, named, name, stamp, stored, stands, error));
    }
    if (save[0] == '\0' || (named != NULL && strcmp(save_text(named).text, save) == 0)) {
        return CKPTD_OK;
    }
    for (size_t i = 0; i < self->list->count; i++) {
        if (strcmp(save_text(self->list->items[i]).text, save) == 0) {
            TRY(judge(self, self->list->items[i], name, stamp, stored, stands, error));
        }
    }
    return CKPTD_OK;
}

static ckptd_code review_file(const reviewer *self, const folder *records, const char *stored,
                              ckptd_error *error)
{
    cJSON *record = NULL;
    ckptd_code code = marker_file_read(records, stored, &record, error);
    bool stands = false;
    if (code == CKPTD_OK) {
        code = review_record(self, record, stored, &stands, error);
        cJSON_Delete(record);
        TRY(code);
    } else if (code != CKPTD_ERR_DAMAGED) {
        return code == CKPTD_ERR_NO_MEMORY ? code : CKPTD_OK;
    }
    ckptd_error ignored;
    if (!stands && self->tidies) {
        folder_remove(records, stored, &ignored);
    }
    return CKPTD_OK;
}

static void remove_if_abandoned(const folder *records, const char *draft)
{
    struct stat status;
    ckptd_error ignored;
    if (folder_stat(records, draft, &status, &ignored) == CKPTD_OK &&
        status.st_mtim.tv_sec + ABANDONED_S < (time_t)(clock_wall_ms() / 1000)) {
        folder_remove(records, draft, &ignored);
    }
}

static ckptd_code review_all(const reviewer *self, const folder *records, ckptd_error *error)
{
    folder_items children;
    TRY(folder_list(records, &children, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        if (!file_is_draft(children.items[i].name)) {
            code = review_file(self, records, children.items[i].name, error);
        } else if (self->tidies) {
            remove_if_abandoned(records, children.items[i].name);
        }
    }
    folder_items_free(&children);
    const damaged_files *found = self->found;
    for (size_t i = 0, count = found->count; code == CKPTD_OK && i < count; i++) {
        const damaged_files earlier = {found->items, i, i};
        if (!has_stamp(&earlier, found->items[i].stamp)) {
            code = add_links(self, found->items[i], RECENT_CHECKPOINTS, error);
        }
    }
    return code;
}

/* Records that cannot be opened, such as another user's, are as none. */
static ckptd_code review(const reviewer *self, ckptd_error *error)
{
    *self->found = (damaged_files){0};
    for (size_t i = 0; i < self->list->count; i++) {
        self->list->items[i]->is_damaged = false;
    }
    folder records;
    if (folder_open_in(self->run, NAME_DAMAGE, &records, error) != CKPTD_OK) {
        return CKPTD_OK;
    }
    const ckptd_code code = review_all(self, &records, error);
    folder_close(&records);
    if (self->tidies && self->found->count == 0) {
        folder_remove_empty(self->run, NAME_DAMAGE);
    }
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

ckptd_code damage_review(const folder *run, catalog *list, damaged_files *found, ckptd_error *error)
{
    return review(&(reviewer){run, list, false, NULL, found}, error);
}

ckptd_code damage_mark(const folder *run, catalog *list, ckptd_error *error)
{
    damaged_files found;
    const ckptd_code code = damage_review(run, list, &found, error);
    free(found.items);
    return code;
}

ckptd_code damage_count(const folder *run, catalog *list, bool tidies, size_t *count,
                        ckptd_error *error)
{
    *count = 0;
    if (!holds(run, NAME_DAMAGE)) {
        return CKPTD_OK;
    }
    TRY(catalog_refresh(run, list, error));
    damaged_files found;
    const ckptd_code code = review(&(reviewer){run, list, tidies, NULL, &found}, error);
    free(found.items);
    for (size_t i = 0; i < list->count; i++) {
        *count += list->items[i]->is_damaged;
    }
    return code;
}

bool damage_hits_inode(const damaged_files *found, uint64_t inode)
{
    for (size_t i = 0; i < found->count; i++) {
        if (found->items[i].stamp.inode == inode) {
            return true;
        }
    }
    return false;
}

static void record(const reviewer *self, const damaged_file *which)
{
    ckptd_error ignored;
    if (add(self, which, false, &ignored) == CKPTD_OK) {
        add_links(self, *which, SIZE_MAX, &ignored);
    }
}

void damage_record(const folder *run, catalog *list, catalog_item *item, const char *name)
{
    damaged_files found = {0};
    struct stat status;
    const damaged_file which = look_at(run, item, name, &status);
    record(&(reviewer){run, list, true, NULL, &found}, &which);
    free(found.items);
}

static bool is_suspect(const damage_suspects *packs, const char *name)
{
    for (size_t i = 0; i < packs->count; i++) {
        if (strcmp(packs->items[i].text, name) == 0) {
            return true;
        }
    }
    return false;
}

/* Each stamp is taken before the file is read, so that a repair meanwhile voids the record. */
static void investigate(const reviewer *self, catalog_item *item, const damage_suspects *packs)
{
    struct stat status;
    damaged_file which = look_at(self->run, item, NAME_MANIFEST, &status);
    folder checkpoint;
    ckptd_error ignored;
    const ckptd_code code = catalog_item_open(self->run, item, &checkpoint, &ignored);
    if (code == CKPTD_ERR_DAMAGED) {
        record(self, &which);
    }
    if (code != CKPTD_OK) {
        return;
    }
    const store objects = posix_store(&checkpoint);
    file_list files = {0};
    file_list_add_all(&files, objects, &item->root, &ignored);
    for (size_t i = 0; i < files.count; i++) {
        const listed_file *listed = &files.items[i];
        which = look_at(self->run, item, listed->name, &status);
        const bool is_large = listed->kind == FILE_KIND_PACK || listed->kind == FILE_KIND_STOCK;
        const bool needs_reading = !is_large ||
                                   which.stamp.size_bytes != listed->record.size_bytes ||
                                   is_suspect(packs, listed->name);
        if (needs_reading && !S_ISLNK(status.st_mode) && !is_known(self, &which) &&
            is_fault(listed_file_check(objects, listed, &ignored))) {
            record(self, &which);
        }
    }
    file_list_free(&files);
    folder_close(&checkpoint);
}

void damage_investigate(const folder *run, const char *name, const damage_suspects *packs)
{
    if (!holds(run, NAME_RUN_ID) && !holds(run, NAME_PENDING)) {
        return;
    }
    catalog list = {0};
    damaged_files found = {0};
    const reviewer self = {run, &list, true, NULL, &found};
    ckptd_error ignored;
    if (catalog_refresh(run, &list, &ignored) == CKPTD_OK && review(&self, &ignored) == CKPTD_OK &&
        catalog_find(&list, name) != NULL) {
        investigate(&self, catalog_find(&list, name), packs);
    }
    free(found.items);
    catalog_free(&list);
}

void damage_reconsider(const folder *run, const char *name)
{
    catalog list = {0};
    damaged_files found = {0};
    ckptd_error ignored;
    if (holds(run, NAME_DAMAGE) && catalog_refresh(run, &list, &ignored) == CKPTD_OK) {
        review(&(reviewer){run, &list, true, name, &found}, &ignored);
    }
    free(found.items);
    catalog_free(&list);
}

ckptd_code damage_open_run_of(const char *path, folder *run, entry_name *name, ckptd_error *error)
{
    char real[PATH_MAX];
    TRY(folder_resolve_path(path, real, error));
    char *slash = strrchr(real, '/');
    *name = name_entry(slash + 1);
    slash[slash == real] = '\0';
    return folder_open(real, run, error);
}
