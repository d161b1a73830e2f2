#include "common/reader/selection.h"

#include <inttypes.h>
#include <string.h>

#include "common/interop/foreign_formats.h"
#include "common/repo/membership.h"
#include "common/repo/naming.h"

enum { STEPS_SHOWN = 10, NAMES_SHOWN = 3 };

static bool is_rejected(const catalog_item *item, const rejected_items *rejected)
{
    for (size_t i = 0; i < rejected->count; i++) {
        if (rejected->items[i].commit == item->commit &&
            strcmp(rejected->items[i].name.text, item->name) == 0) {
            return true;
        }
    }
    return false;
}

/* Of a sole checkpoint that cannot be read, the cause is worth more than "no such step". */
static bool fits(const catalog_item *item, const ckptd_read_options *options)
{
    if (item->membership == CKPTD_ALONE && item->status != CKPTD_OK) {
        return true;
    }
    if (options->has_step && item->step != options->step) {
        return false;
    }
    if (options->commit != 0) {
        return item->commit == options->commit;
    }
    return options->before_commit == 0 || item->commit < options->before_commit;
}

/* Lone files without a step may well be a model and its optimizer, and not saves of one state. */
bool selection_may_be_latest(const source *from, const catalog_item *item)
{
    if (from->is_run && item->is_file && item->status == CKPTD_OK && item->step == 0) {
        return false;
    }
    return item->membership == from->list.resumable;
}

catalog_item *selection_find(const source *from, const ckptd_read_options *options,
                             const rejected_items *rejected)
{
    const catalog *list = &from->list;
    catalog_item *other = NULL;
    for (size_t i = list->count; i-- > 0;) {
        catalog_item *item = list->items[i];
        if (!fits(item, options) || is_rejected(item, rejected)) {
            continue;
        }
        if (selection_may_be_latest(from, item)) {
            return item;
        }
        if (other == NULL || (other->status != CKPTD_OK && item->status == CKPTD_OK)) {
            other = item;
        }
    }
    return options->has_step || options->commit != 0 ? other : NULL;
}

/* Why `item` is worth a word beside `chosen`, or NULL. The commit numbers of two runs say nothing
 * of which is the newer. */
static const char *reason_to_mention(const catalog *list, const catalog_item *item,
                                     const catalog_item *chosen)
{
    if (item->is_file) {
        return chosen == NULL ? "a lone file with no step" : NULL;
    }
    const bool is_resumable = item->membership == list->resumable;
    if (item->duplicate_of != NULL &&
        (is_resumable || item->duplicate_of->membership != list->resumable)) {
        return NULL;
    }
    if (!is_resumable) {
        if (chosen != NULL && catalog_item_has_meta(item) && item->step <= chosen->step) {
            return NULL;
        }
        return item->membership == CKPTD_COPIED ? "copied in" : "renamed";
    }
    if (chosen == NULL || item->status != CKPTD_OK || item->commit > chosen->commit) {
        return NULL;
    }
    const save_meta *meta = &item->root.meta;
    const bool has_later_step = item->step > chosen->step;
    if (strcmp(item->root.run.text, chosen->root.run.text) != 0 &&
        item->membership == CKPTD_COPIED) {
        return has_later_step || meta->time_ms > chosen->root.meta.time_ms ? "from another run"
                                                                           : NULL;
    }
    if (membership_are_rivals(item, chosen)) {
        return "from another copy of this run";
    }
    return has_later_step && meta->lineage != chosen->root.meta.lineage ? "of an earlier lineage"
                                                                        : NULL;
}

bool selection_note_others(const source *from, const catalog_item *chosen, ckptd_error *note)
{
    const catalog *list = &from->list;
    size_t count = 0;
    error_format(note, CKPTD_ERR_EMPTY, "%s holds", from->top.path);
    for (size_t i = list->count; i-- > 0;) {
        const catalog_item *item = list->items[i];
        const char *reason = reason_to_mention(list, item, chosen);
        if (reason == NULL || ++count > NAMES_SHOWN) {
            continue;
        }
        error_format_suffix(note, "%s '%s' (", count > 1 ? "," : "", item->name);
        if (item->status != CKPTD_OK) {
            error_format_suffix(note, "unreadable)");
        } else if (item->is_file) {
            error_format_suffix(note, "%s)", reason);
        } else {
            error_format_suffix(note, "step %" PRId64 ", %s)", item->step, reason);
        }
    }
    if (count > NAMES_SHOWN) {
        error_format_suffix(note, " and %zu more", count - NAMES_SHOWN);
    }
    error_format_suffix(note, ", which %s read only if you ask for %s step or path",
                        count > 1 ? "are" : "is", count > 1 ? "their" : "its");
    return count > 0;
}

/* While a save takes its name, the newest checkpoint has its default name for a moment. */
bool selection_has_lost_name(const source *from, const catalog_item *chosen)
{
    struct stat status;
    ckptd_error ignored;
    return chosen->root.meta.name != NULL && chosen->naming == NAMING_DEFAULT &&
           !naming_is_under_way(&from->top) &&
           folder_stat(&from->top, chosen->name, &status, &ignored) == CKPTD_OK &&
           folder_stat(&from->top, chosen->root.meta.name, &status, &ignored) ==
               CKPTD_ERR_NOT_FOUND;
}

ckptd_code selection_no_such_step(const source *from, int64_t step, ckptd_error *error)
{
    const catalog *list = &from->list;
    error_format(error, CKPTD_ERR_NOT_FOUND, "%s has no checkpoint of step %" PRId64 "; it has",
                 from->top.path, step);
    if (list->count == 0) {
        error_format_suffix(error, " none at all");
        foreign_formats_mention(from->top.path, error);
    } else if (list->count > STEPS_SHOWN) {
        error_format_suffix(error, " ...");
    }
    for (size_t i = list->count - size_min(list->count, STEPS_SHOWN); i < list->count; i++) {
        if (list->items[i]->duplicate_of == NULL) {
            error_format_suffix(error, " %" PRId64 "%s", list->items[i]->step,
                                i + 1 < list->count ? "," : "");
        }
    }
    return error_code(error);
}
