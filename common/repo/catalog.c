#include "common/repo/catalog.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/store/posix.h"

static int compare_items(const void *left, const void *right)
{
    const catalog_item *a = left;
    const catalog_item *b = right;
    return a->commit != b->commit ? COMPARE(a->commit, b->commit) : COMPARE(a->step, b->step);
}

/* A link to something else is foreign. One that leads nowhere may be a checkpoint on a disk that is
 * not mounted, so it must not be passed over in silence. */
static bool may_be_checkpoint(const folder *run, const char *link)
{
    struct stat status;
    ckptd_error ignored;
    return folder_stat(run, name_in(link, NAME_MANIFEST).text, &status, &ignored) == CKPTD_OK ||
           folder_stat(run, name_in(link, "").text, &status, &ignored) == CKPTD_ERR_NOT_FOUND;
}

ckptd_code catalog_list(const folder *run, catalog *list, ckptd_error *error)
{
    *list = (catalog){.next_commit = 1};
    folder_items names;
    TRY(folder_list(run, &names, error));
    bool pushed = true;
    for (size_t i = 0; pushed && i < names.count; i++) {
        catalog_item item = {.is_link = names.items[i].is_link};
        if (name_parse_checkpoint(names.items[i].name, &item.commit, &item.step)) {
            list->next_commit = size_max(list->next_commit, item.commit + 1);
            if (item.is_link ? may_be_checkpoint(run, names.items[i].name)
                             : names.items[i].is_folder) {
                pushed = array_push(list, item);
            }
        }
    }
    folder_items_free(&names);
    if (!pushed) {
        catalog_free(list);
        return error_no_memory(error);
    }
    if (list->count > 1) {
        qsort(list->items, list->count, sizeof *list->items, compare_items);
    }
    return CKPTD_OK;
}

void catalog_free(catalog *list)
{
    free(list->items);
    *list = (catalog){0};
}

short_name catalog_name(catalog_item item)
{
    return name_checkpoint(item.commit, item.step);
}

ckptd_code catalog_explain(const folder *run, catalog_item item, const folder *opened,
                           ckptd_error *error)
{
    struct stat status;
    ckptd_error probe;
    if ((error->code == CKPTD_ERR_DAMAGED || error->code == CKPTD_ERR_IO) &&
        folder_stat(run, catalog_name(item).text, &status, &probe) == CKPTD_ERR_NOT_FOUND) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s was removed while it was being read",
                         opened->path);
    }
    return error_code(error);
}

ckptd_code catalog_open(const folder *run, catalog_item item, folder *opened, manifest *parsed,
                        ckptd_error *error)
{
    folder own;
    folder *checkpoint = opened != NULL ? opened : &own;
    if (!item.is_link) {
        TRY(folder_open_in(run, catalog_name(item).text, checkpoint, error));
    } else if (folder_follow(run, catalog_name(item).text, checkpoint, error) != CKPTD_OK) {
        error->code = CKPTD_ERR_UNSUPPORTED;
        return error_suffix(error, " (it is a link: bring its target back, or remove it)");
    }
    ckptd_code code = manifest_read(posix_store(checkpoint), parsed, error);
    if (code != CKPTD_OK) {
        code = catalog_explain(run, item, checkpoint, error);
    } else if (parsed->meta.step != item.step) {
        code = error_set(error, CKPTD_ERR_DAMAGED,
                         "%s holds step %" PRId64 ", which is not its name's", checkpoint->path,
                         parsed->meta.step);
        manifest_free(parsed);
    }
    if (code != CKPTD_OK || opened == NULL) {
        folder_close(checkpoint);
    }
    return code;
}

bool catalog_failure_may_pass(ckptd_code code)
{
    return code == CKPTD_ERR_IO || code == CKPTD_ERR_NO_MEMORY;
}

ckptd_code catalog_find_head(const folder *run, catalog_head *head, ckptd_error *error)
{
    catalog list;
    TRY(catalog_list(run, &list, error));
    *head = (catalog_head){.next_commit = list.next_commit};
    ckptd_code code = CKPTD_OK;
    for (size_t i = list.count; i-- > 0 && code == CKPTD_OK && !head->found;) {
        manifest parsed;
        code = catalog_open(run, list.items[i], NULL, &parsed, error);
        if (code == CKPTD_OK) {
            const save_meta *meta = &parsed.meta;
            *head = (catalog_head){.next_commit = list.next_commit,
                                   .found = true,
                                   .item = list.items[i],
                                   .epoch = meta->epoch,
                                   .sequence = meta->sequence,
                                   .writer = meta->writer,
                                   .lineage = meta->lineage,
                                   .totals = parsed.totals};
            manifest_free(&parsed);
        } else if (!catalog_failure_may_pass(code)) {
            code = CKPTD_OK;
        }
    }
    catalog_free(&list);
    return code;
}
