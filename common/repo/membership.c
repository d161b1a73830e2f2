/* A member has the run's id, and a name that its save gave it. A copy has such a name, or one of
 * its labels', and is no member. All else was renamed.
 *
 * A checkpoint whose manifest cannot be read must not be passed over in silence. So unless it was
 * plainly renamed, it counts among those that a restore tries. */
#include "common/repo/membership.h"

#include <stdlib.h>
#include <string.h>

static bool names_no_run(const catalog_item *item)
{
    return item->root.run.text[0] == '\0';
}

/* A run that has lost its id may have gone on in format 2. Its old checkpoints must not then pass
 * for its only members. */
bool membership_adopts_format_1(catalog_item *const *items, size_t count, const run_id *run)
{
    if (run_id_is_set(run)) {
        return run->adopts_format_1;
    }
    bool has_any = false;
    for (size_t i = 0; i < count; i++) {
        const catalog_item *item = items[i];
        if (item->root.follows_format_1 && item->naming >= NAMING_SECOND) {
            return false;
        }
        has_any |= item->naming == NAMING_DEFAULT && names_no_run(item);
    }
    return has_any;
}

static ckptd_membership of_readable(const catalog_item *item, const run_id *run, bool adopts)
{
    const bool has_id =
        names_no_run(item) ? adopts : strcmp(item->root.run.text, run->id.text) == 0;
    if (has_id && item->naming >= NAMING_SECOND) {
        return CKPTD_MEMBER;
    }
    return item->naming == NAMING_OTHER ? CKPTD_RENAMED : CKPTD_COPIED;
}

/* Nothing says which save it is, and it is not proven damaged. */
static bool may_be_newest(const catalog_item *item)
{
    if (item->stored_commit != 0 || catalog_item_has_meta(item)) {
        return false;
    }
    return item->is_closed ? catalog_failure_may_pass(item->status)
                           : item->status != CKPTD_ERR_DAMAGED;
}

static ckptd_membership classify(catalog_item **items, size_t count, const run_id *run)
{
    const bool adopts = membership_adopts_format_1(items, count, run);
    bool has_member = false;
    bool has_copy = false;
    for (size_t i = 0; i < count; i++) {
        if (items[i]->status == CKPTD_OK) {
            items[i]->membership = of_readable(items[i], run, adopts);
            has_member |= items[i]->membership == CKPTD_MEMBER;
            has_copy |= items[i]->membership == CKPTD_COPIED;
        }
    }
    const ckptd_membership resumable = has_copy && !has_member ? CKPTD_COPIED : CKPTD_MEMBER;
    for (size_t i = 0; i < count; i++) {
        if (items[i]->status != CKPTD_OK) {
            const bool counts = items[i]->naming != NAMING_OTHER || may_be_newest(items[i]);
            items[i]->membership = counts ? resumable : CKPTD_RENAMED;
        }
    }
    return resumable;
}

static int compare_saves(const catalog_item *a, const catalog_item *b)
{
    const save_meta *left = &a->root.meta;
    const save_meta *right = &b->root.meta;
    if (left->epoch != right->epoch) {
        return COMPARE(left->epoch, right->epoch);
    }
    if (left->sequence != right->sequence) {
        return COMPARE(left->sequence, right->sequence);
    }
    return strcmp(left->writer.text, right->writer.text);
}

/* Of one save, those that have a commit number come first. */
static int by_save(const void *left, const void *right)
{
    const catalog_item *a = *(catalog_item *const *)left;
    const catalog_item *b = *(catalog_item *const *)right;
    const int order = compare_saves(a, b);
    return order != 0 ? order : COMPARE(b->stored_commit, a->stored_commit);
}

/* Format 1 keeps the commit number in the default name alone, and a damaged manifest has none. Such
 * a checkpoint takes the number of another folder of its save, or else follows the earlier saves.
 */
static void infer_commits(catalog_item **items, size_t count)
{
    qsort((void *)items, count, sizeof(catalog_item *), by_save);
    uint64_t highest = 0;
    uint64_t highest_of_all = 0;
    for (size_t i = 0; i < count; i++) {
        catalog_item *item = items[i];
        if (catalog_item_has_meta(item) && item->commit == 0) {
            const bool is_repeat = i > 0 && compare_saves(items[i - 1], item) == 0;
            item->commit =
                is_repeat ? items[i - 1]->commit : size_max(highest + 1, item->root.meta.lineage);
        }
        if (catalog_item_has_meta(item)) {
            highest = size_max(highest, item->commit);
        }
        highest_of_all = size_max(highest_of_all, item->commit);
    }
    for (size_t i = 0; i < count; i++) {
        if (may_be_newest(items[i])) {
            items[i]->commit = highest_of_all + 1;
        }
    }
}

static int by_commit(const void *left, const void *right)
{
    const catalog_item *a = *(catalog_item *const *)left;
    const catalog_item *b = *(catalog_item *const *)right;
    if (a->commit != b->commit) {
        return COMPARE(a->commit, b->commit);
    }
    const int keys[] = {compare_saves(a, b),
                        COMPARE(a->status == CKPTD_OK, b->status == CKPTD_OK),
                        COMPARE(b->membership, a->membership),
                        COMPARE(a->naming, b->naming),
                        COMPARE(b->is_link, a->is_link),
                        COMPARE(a->step, b->step)};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (keys[i] != 0) {
            return keys[i];
        }
    }
    return strcmp(b->name, a->name);
}

ckptd_membership membership_assign(catalog_item **items, size_t count, const run_id *run)
{
    if (count == 0) {
        return CKPTD_MEMBER;
    }
    const ckptd_membership resumable = classify(items, count, run);
    bool all_have_commits = true;
    for (size_t i = 0; i < count; i++) {
        items[i]->commit = items[i]->stored_commit;
        items[i]->duplicate_of = NULL;
        all_have_commits &= items[i]->commit != 0;
    }
    if (!all_have_commits) {
        infer_commits(items, count);
    }
    qsort((void *)items, count, sizeof(catalog_item *), by_commit);
    for (size_t i = count - 1; i-- > 0;) {
        catalog_item *item = items[i];
        const catalog_item *next = items[i + 1];
        if (item->commit == next->commit && item->status == CKPTD_OK &&
            compare_saves(item, next) == 0) {
            item->duplicate_of = next->duplicate_of != NULL ? next->duplicate_of : next;
        }
    }
    return resumable;
}

/* In one history each epoch has one writer, and commit numbers rise with epochs and sequences. */
bool membership_are_rivals(const catalog_item *a, const catalog_item *b)
{
    const save_meta *left = &a->root.meta;
    const save_meta *right = &b->root.meta;
    if (!catalog_item_is_sound_member(a) || !catalog_item_is_sound_member(b) ||
        left->lineage != right->lineage) {
        return false;
    }
    if (left->epoch == right->epoch) {
        return strcmp(left->writer.text, right->writer.text) != 0;
    }
    return COMPARE(a->commit, b->commit) != COMPARE(left->epoch, right->epoch);
}
