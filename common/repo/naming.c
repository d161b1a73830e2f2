/* A save whose name is free is committed under it. Any other is committed under its default name,
 * with an intent in its epoch, and then each name is given in turn:
 *
 *     point the holder's labels at the name that it will get -> sync -> move the holder aside
 *     -> sync -> rename the new folder or link -> sync
 *
 * A member moves to its default name, or into the trash if its save has another whole folder.
 * Anything else moves to NAME.stock. Each step first looks whether it is done, so recovery or the
 * next daemon can repeat all of it. A name that a later save has claimed is left to that one. */
#include "common/repo/naming.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/fs/tree_copy.h"
#include "common/repo/integrity/second_copy.h"
#include "common/repo/retention.h"
#include "common/repo/trash.h"
#include "common/repo/user_files.h"
#include "common/util/hooks.h"

#define INTENT_PREFIX "intent."
#define FORMAT_1_INTENT_PREFIX "label."
#define NAME_SECOND_COPY "second"
#define LACKS_NAME "a checkpoint of an earlier job lacks one of its names: "
#define NEWEST 0 /* in place of a sequence */

enum { MAX_SPARE_NAMES = 10000, MAX_ATTEMPTS = 3 };

static short_name intent_name(uint64_t sequence)
{
    short_name name;
    snprintf(name.text, sizeof name.text, INTENT_PREFIX "%" PRIu64, sequence);
    return name;
}

static bool parse_intent(const char *name, uint64_t *sequence)
{
    *sequence = NEWEST;
    if (strncmp(name, INTENT_PREFIX, strlen(INTENT_PREFIX)) == 0) {
        return name_parse_number(name + strlen(INTENT_PREFIX), "", sequence);
    }
    return strncmp(name, FORMAT_1_INTENT_PREFIX, strlen(FORMAT_1_INTENT_PREFIX)) == 0;
}

bool naming_is_intent(const char *name)
{
    uint64_t sequence = NEWEST;
    return parse_intent(name, &sequence);
}

ckptd_code naming_intend(const folder *epoch, uint64_t sequence, ckptd_error *error)
{
    file intent;
    TRY(folder_remove(epoch, intent_name(sequence).text, error));
    TRY(file_create(epoch, intent_name(sequence).text, false, &intent, error));
    file_close(&intent);
    return folder_sync(epoch, error);
}

static ckptd_code look_up(const folder *run, const char *name, struct stat *status, bool *found,
                          ckptd_error *error)
{
    const ckptd_code code = folder_stat(run, name, status, error);
    *found = code == CKPTD_OK;
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

/* A child of the run, by way of the epoch, so that a fenced writer cannot reach it. */
static inner_path fenced(const namer *self, const char *name)
{
    return name_in(name_in(self->work_path, "../..").text, name);
}

static ckptd_code move(const namer *self, const char *from, const char *to, ckptd_error *error)
{
    catalog_forget(self->list, from);
    catalog_forget(self->list, to);
    TRY(tree_move(self->run, fenced(self, from).text, to,
                  name_in(self->work_path, NAME_MOVING).text, self->hooks, error));
    return folder_sync(self->run, error);
}

/* The labels go first. If they went last, recovery could not tell whose they were. */
static ckptd_code move_labels(const namer *self, const char *from, const char *to,
                              ckptd_error *error)
{
    const label_list *links = &self->list->links;
    TRY(retention_add_inner_links(self->run, self->list, error));
    for (size_t i = 0; i < links->count && !links->items[i].is_label; i++) {
        const ckptd_code code =
            label_redirect(self->run, self->work_path, &links->items[i], from, to, error);
        if (code == CKPTD_ERR_DENIED) {
            hooks_warn(self->hooks, "the link %s cannot follow its checkpoint to %s: %s",
                       links->items[i].name, to, error->message);
        } else if (code != CKPTD_OK) {
            return code;
        }
    }
    const label *labels = NULL;
    const size_t count = label_list_find(links, from, &labels);
    for (size_t i = 0; i < count; i++) {
        TRY(label_set(self->run, self->work_path, labels[i].name, to, error));
    }
    return count > 0 ? folder_sync(self->run, error) : CKPTD_OK;
}

static ckptd_code move_with_labels(const namer *self, const char *from, const char *to,
                                   ckptd_error *error)
{
    TRY(move_labels(self, from, to, error));
    return move(self, from, to, error);
}

static ckptd_code set_aside(const namer *self, const char *name, ckptd_error *error)
{
    entry_name spare;
    snprintf(spare.text, sizeof spare.text, "%s.stock", name);
    for (unsigned number = 2; number <= MAX_SPARE_NAMES; number++) {
        struct stat status;
        bool is_taken = false;
        TRY(look_up(self->run, spare.text, &status, &is_taken, error));
        if (!is_taken) {
            TRY(move_with_labels(self, name, spare.text, error));
            hooks_warn(self->hooks,
                       "%s/%s was in the way of a new checkpoint, and is not one of this run's. It "
                       "is kept as %s, which is never pruned",
                       self->run->path, name, spare.text);
            return CKPTD_OK;
        }
        snprintf(spare.text, sizeof spare.text, "%s.stock.%u", name, number);
    }
    return error_set(error, CKPTD_ERR_LIMIT, "%s has too many names like %s.stock", self->run->path,
                     name);
}

/* Another member that holds the same save, and is whole; or NULL. */
static ckptd_code find_twin(const namer *self, const catalog_item *item, const catalog_item **twin,
                            ckptd_error *error)
{
    *twin = NULL;
    for (size_t i = self->list->count; *twin == NULL && i-- > 0;) {
        catalog_item *other = self->list->items[i];
        if (other->commit != item->commit || other == item || other->is_link) {
            continue;
        }
        if (catalog_failure_may_pass(other->status)) {
            return error_set(error, other->status, "%s", other->problem);
        }
        if (!catalog_item_is_sound_member(other) ||
            !meta_is_same_save(&other->root.meta, &item->root.meta)) {
            continue;
        }
        const ckptd_code code =
            retention_check_whole(self->run, other, &(retention_policy){0}, error);
        if (catalog_failure_may_pass(code)) {
            return code;
        }
        *twin = code == CKPTD_OK ? other : NULL;
    }
    return CKPTD_OK;
}

ckptd_code naming_displace(const namer *self, catalog_item *holder, ckptd_error *error)
{
    const catalog_item *twin = NULL;
    TRY(find_twin(self, holder, &twin, error));
    if (twin != NULL) {
        TRY(move_labels(self, holder->name, twin->name, error));
        TRY(trash_put(self->run, self->work_path, &(catalog_items){&holder, 1, 1}, error));
        return folder_sync(self->run, error);
    }
    const short_name fallback = catalog_item_default_name(holder);
    struct stat status;
    bool is_taken = false;
    TRY(look_up(self->run, fallback.text, &status, &is_taken, error));
    if (is_taken) {
        return set_aside(self, holder->name, error);
    }
    return move_with_labels(self, holder->name, fallback.text, error);
}

static bool is_plain_folder(const catalog *list, const char *name)
{
    for (size_t i = 0; i < list->plain_folders.count; i++) {
        if (strcmp(list->plain_folders.items[i], name) == 0) {
            return true;
        }
    }
    return false;
}

/* The checkpoint that the existing folder `name` is, or NULL. A filesystem that ignores case may
 * list it under another spelling. */
static catalog_item *find_holder(const catalog *list, const char *name)
{
    catalog_item *holder = catalog_find(list, name);
    if (holder != NULL || is_plain_folder(list, name)) {
        return holder;
    }
    for (size_t i = 0; i < list->count; i++) {
        if (strcasecmp(list->items[i]->name, name) == 0) {
            return list->items[i];
        }
    }
    return NULL;
}

static ckptd_code vacate_folder(const namer *self, const char *name, bool for_label,
                                ckptd_error *error)
{
    catalog_forget(self->list, name);
    TRY(catalog_refresh(self->run, self->list, error));
    catalog_item *holder = find_holder(self->list, name);
    if (holder == NULL && folder_remove_empty(self->run, fenced(self, name).text)) {
        return folder_sync(self->run, error);
    }
    if (holder != NULL && catalog_failure_may_pass(holder->status)) {
        return error_set(error, holder->status, "%s", holder->problem);
    }
    /* A label that is a file has a name of its own. */
    if (holder != NULL && for_label && strcmp(holder->name, name) != 0) {
        return CKPTD_OK;
    }
    if (holder != NULL && catalog_item_is_sound_member(holder)) {
        return naming_displace(self, holder, error);
    }
    return set_aside(self, name, error);
}

/* Makes `name` free. With `keeps_label`, a label may stay, for another to replace in one step. */
static ckptd_code vacate(const namer *self, const char *name, bool keeps_label, ckptd_error *error)
{
    struct stat status;
    bool is_taken = false;
    bool is_label = false;
    TRY(look_up(self->run, name, &status, &is_taken, error));
    if (is_taken && S_ISDIR(status.st_mode)) {
        return vacate_folder(self, name, keeps_label, error);
    }
    const ckptd_code code = label_probe(self->run, name, &is_label, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return CKPTD_OK;
    }
    TRY(code);
    if (!is_label) {
        return set_aside(self, name, error);
    }
    if (keeps_label) {
        return CKPTD_OK;
    }
    TRY(label_remove(self->run, self->work_path, name, error));
    return folder_sync(self->run, error);
}

/* The checkpoint that is being named. The catalog changes meanwhile, so it has its own manifest. */
typedef struct heir {
    catalog_item *own;
    uint64_t commit;
    entry_name place;   /* where it lies now */
    bool may_lack_copy; /* a full disk is then a warning */
} heir;

static bool is_claimed_later(const catalog *list, uint64_t commit, const char *name)
{
    for (size_t i = list->count; i-- > 0 && list->items[i]->commit > commit;) {
        if (catalog_item_is_sound_member(list->items[i]) &&
            meta_has_name(&list->items[i]->root.meta, name)) {
            return true;
        }
    }
    return false;
}

/* Another program may make the folder again between the two renames, hence the attempts. A name
 * that the filesystem refuses does not cost the save. */
static ckptd_code give_name(const namer *self, heir *named, ckptd_error *error)
{
    const save_meta *meta = &named->own->root.meta;
    if (meta->name == NULL || named->own->naming != NAMING_DEFAULT ||
        is_claimed_later(self->list, named->commit, meta->name)) {
        return CKPTD_OK;
    }
    struct stat status;
    bool is_taken = true;
    ckptd_error refusal;
    for (int attempt = 0; is_taken && attempt < MAX_ATTEMPTS; attempt++) {
        if (meta->joins_folder) {
            TRY(user_files_take_in(self->run, self->list, self->work_path, meta, named->place.text,
                                   error));
        }
        TRY(vacate(self, meta->name, false, error));
        catalog_forget(self->list, meta->name);
        if (folder_rename(self->run, fenced(self, named->place.text).text, meta->name, &refusal) ==
            CKPTD_OK) {
            named->place = name_entry(meta->name);
            return folder_sync(self->run, error);
        }
        TRY(look_up(self->run, meta->name, &status, &is_taken, error));
    }
    if (catalog_failure_may_pass(refusal.code) || refusal.code == CKPTD_ERR_NO_SPACE) {
        *error = refusal;
        return error_code(error);
    }
    hooks_warn(self->hooks, "step %" PRId64 " keeps the name %s: %s", meta->step, named->place.text,
               refusal.message);
    return CKPTD_OK;
}

static ckptd_code give_labels(const namer *self, const heir *named, ckptd_error *error)
{
    const save_meta *meta = &named->own->root.meta;
    for (size_t i = 0; i < meta->label_count; i++) {
        const char *name = meta->labels[i];
        if (!is_claimed_later(self->list, named->commit, name) &&
            (vacate(self, name, true, error) != CKPTD_OK ||
             label_set(self->run, self->work_path, name, named->place.text, error) != CKPTD_OK)) {
            return error_prefix(error, "publishing the label '%s'", name);
        }
    }
    return meta->label_count > 0 ? folder_sync(self->run, error) : CKPTD_OK;
}

static ckptd_code copy_into_epoch(const namer *self, const heir *named, ckptd_error *error)
{
    folder original;
    folder epoch = FOLDER_CLOSED;
    struct stat status;
    TRY(folder_open_in(self->run, named->place.text, &original, error));
    ckptd_code code = CKPTD_OK;
    if (folder_stat(&original, "", &status, error) != CKPTD_OK ||
        folder_open_in(self->run, self->work_path, &epoch, error) != CKPTD_OK ||
        folder_remove(&epoch, NAME_SECOND_COPY, error) != CKPTD_OK) {
        code = error_code(error);
    } else {
        epoch.mode = status.st_mode & 0777;
        folder earlier = FOLDER_CLOSED;
        const catalog_item *holder = catalog_find(self->list, named->own->root.meta.second_name);
        if (holder != NULL && catalog_item_is_sound_member(holder)) {
            folder_open_in(self->run, holder->name, &earlier, error);
        }
        code = second_copy_make(&original, &earlier, &epoch, NAME_SECOND_COPY, self->hooks, error);
        folder_close(&earlier);
    }
    folder_close(&epoch);
    folder_close(&original);
    return code;
}

static ckptd_code give_second_name(const namer *self, const heir *named, ckptd_error *error)
{
    const save_meta *meta = &named->own->root.meta;
    const char *name = meta->second_name;
    if (name == NULL || is_claimed_later(self->list, named->commit, name)) {
        return CKPTD_OK;
    }
    const catalog_item *holder = catalog_find(self->list, name);
    if (holder != NULL && holder->status == CKPTD_OK &&
        meta_is_same_save(&holder->root.meta, meta)) {
        return CKPTD_OK;
    }
    const inner_path copy = name_in(self->work_path, NAME_SECOND_COPY);
    const ckptd_code copying = copy_into_epoch(self, named, error);
    if (copying != CKPTD_OK || vacate(self, name, false, error) != CKPTD_OK ||
        folder_rename(self->run, copy.text, name, error) != CKPTD_OK) {
        ckptd_error ignored;
        folder_remove(self->run, copy.text, &ignored);
        error_format_prefix(error, "copying step %" PRId64 " to '%s'", meta->step, name);
        if (copying != CKPTD_ERR_NO_SPACE || !named->may_lack_copy) {
            return error_code(error);
        }
        hooks_warn(self->hooks, LACKS_NAME "%s", error->message);
        return CKPTD_OK;
    }
    catalog_forget(self->list, name);
    return folder_sync(self->run, error);
}

/* NULL if that save was not committed. */
static ckptd_code find_saved(const catalog *list, uint64_t epoch, uint64_t sequence,
                             const catalog_item **saved, ckptd_error *error)
{
    *saved = NULL;
    for (size_t i = list->count; *saved == NULL && i-- > 0;) {
        const catalog_item *item = list->items[i];
        if (item->membership != CKPTD_RENAMED && catalog_failure_may_pass(item->status)) {
            return error_set(error, item->status, "%s", item->problem);
        }
        if (catalog_item_is_sound_member(item) && item->root.meta.epoch == epoch &&
            (sequence == NEWEST || item->root.meta.sequence == sequence)) {
            *saved = item;
        }
    }
    return CKPTD_OK;
}

static ckptd_code give_all(const namer *self, uint64_t epoch, uint64_t sequence, bool is_recovery,
                           ckptd_error *error)
{
    const catalog_item *saved = NULL;
    TRY(catalog_ensure(self->run, self->list, error));
    TRY(find_saved(self->list, epoch, sequence, &saved, error));
    if (saved == NULL) {
        return CKPTD_OK;
    }
    heir named = {
        .commit = saved->commit, .place = name_entry(saved->name), .may_lack_copy = is_recovery};
    const folder_item child = {.name = named.place.text, .is_link = saved->is_link};
    TRY(catalog_item_read(self->run, &child, &named.own, error));
    ckptd_code code = CKPTD_OK;
    if (named.own != NULL && named.own->status != CKPTD_OK) {
        code = error_set(error, named.own->status, "%s", named.own->problem);
    } else if (named.own != NULL && (give_name(self, &named, error) != CKPTD_OK ||
                                     give_labels(self, &named, error) != CKPTD_OK ||
                                     give_second_name(self, &named, error) != CKPTD_OK)) {
        code = error_code(error);
    }
    catalog_item_free(named.own);
    self->list->is_listed = false;
    return code;
}

ckptd_code naming_finish(const namer *self, uint64_t epoch, uint64_t sequence, ckptd_error *error)
{
    const inner_path intent = name_in(self->work_path, intent_name(sequence).text);
    struct stat status;
    bool is_intended = false;
    TRY(look_up(self->run, intent.text, &status, &is_intended, error));
    if (!is_intended) {
        return CKPTD_OK;
    }
    TRY(give_all(self, epoch, sequence, false, error));
    return folder_remove(self->run, intent.text, error);
}

/* Their order does not matter, since a later save's claim always wins. */
ckptd_code naming_finish_all(const namer *self, uint64_t epoch, ckptd_error *error)
{
    folder opened;
    folder_items children;
    TRY(folder_open_in(self->run, self->work_path, &opened, error));
    ckptd_code code = folder_list(&opened, &children, error);
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        const char *name = children.items[i].name;
        uint64_t sequence = NEWEST;
        if (!parse_intent(name, &sequence)) {
            continue;
        }
        code = give_all(self, epoch, sequence, true, error);
        if (code != CKPTD_OK && code != CKPTD_ERR_NO_SPACE && !catalog_failure_may_pass(code)) {
            hooks_warn(self->hooks, LACKS_NAME "%s", error->message);
            code = CKPTD_OK;
        }
        if (code == CKPTD_OK) {
            code = folder_remove(&opened, name, error);
        }
    }
    folder_items_free(&children);
    folder_close(&opened);
    return code;
}

static bool is_intended(const folder *run, const save_meta *meta, bool is_fenced)
{
    const short_name epoch = name_epoch_path(meta->epoch, is_fenced);
    struct stat status;
    ckptd_error ignored;
    return folder_stat(run, name_in(epoch.text, intent_name(meta->sequence).text).text, &status,
                       &ignored) == CKPTD_OK;
}

static bool has_intent(const folder *pending, const char *name)
{
    folder epoch;
    folder_items children = {0};
    ckptd_error ignored;
    bool found = false;
    if (folder_open_in(pending, name, &epoch, &ignored) == CKPTD_OK &&
        folder_list(&epoch, &children, &ignored) == CKPTD_OK) {
        for (size_t i = 0; i < children.count; i++) {
            found |= strncmp(children.items[i].name, INTENT_PREFIX, strlen(INTENT_PREFIX)) == 0;
        }
        folder_items_free(&children);
    }
    folder_close(&epoch);
    return found;
}

bool naming_is_under_way(const folder *run)
{
    folder pending;
    folder_items epochs = {0};
    ckptd_error ignored;
    bool found = false;
    if (folder_open_in(run, NAME_PENDING, &pending, &ignored) == CKPTD_OK &&
        folder_list(&pending, &epochs, &ignored) == CKPTD_OK) {
        for (size_t i = 0; !found && i < epochs.count; i++) {
            found = epochs.items[i].is_folder && has_intent(&pending, epochs.items[i].name);
        }
        folder_items_free(&epochs);
    }
    folder_close(&pending);
    return found;
}

/* A label may also point ahead, at the default name that its checkpoint is about to get. */
const catalog_item *naming_find_heir(const folder *run, const catalog *list, const char *name)
{
    for (size_t i = list->count; i-- > 0;) {
        const catalog_item *item = list->items[i];
        const save_meta *meta = &item->root.meta;
        if (catalog_item_is_sound_member(item) && meta_has_name(meta, name)) {
            if (is_intended(run, meta, false) || is_intended(run, meta, true)) {
                return item;
            }
            break;
        }
    }
    entry_name target = {""};
    ckptd_error ignored;
    label_read(run, name, &target, &ignored);
    for (size_t i = list->count; target.text[0] != '\0' && i-- > 0;) {
        const catalog_item *item = list->items[i];
        if (catalog_item_is_sound_member(item) &&
            strcmp(catalog_item_default_name(item).text, target.text) == 0) {
            return item;
        }
    }
    return NULL;
}
