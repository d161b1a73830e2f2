/* ckptd_delete, ckptd_copy, ckptd_label and ckptd_unlabel. */
#include <stdlib.h>

#include "client/lib/api/list.h"
#include "client/lib/api/open_handles.h"
#include "client/lib/base/abi.h"
#include "client/lib/edit/copying.h"
#include "client/lib/edit/deletion.h"
#include "client/lib/edit/labelling.h"

static ckptd_code begin(const char *path, const ckptd_hooks *hooks, ckptd_error *error)
{
    return path != NULL ? open_handles_await_saves(path, hooks, error) : CKPTD_OK;
}

static void clear(ckptd_listing **listing)
{
    if (listing != NULL) {
        *listing = NULL;
    }
}

ckptd_code ckptd_delete(const char *path, const ckptd_delete_options *options,
                        ckptd_listing **deleted, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    clear(deleted);
    ckptd_delete_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_delete_options", error));
    TRY(begin(path, &chosen.hooks, error));
    source run;
    catalog_items items;
    ckptd_code code = deletion_run(path, &chosen, &run, &items, error);
    if (code == CKPTD_OK && deleted != NULL) {
        code = list_make(&run, items.items, items.count, deleted, error);
    }
    free((void *)items.items);
    source_close(&run);
    return code;
}

static ckptd_code list_one(const split_path *path, ckptd_listing **listing, ckptd_error *error)
{
    source run;
    ckptd_code code = lookup_open_run(path->parent, &run, error);
    if (code == CKPTD_OK) {
        catalog_item *item = catalog_find(&run.list, path->name.text);
        code = list_make(&run, &item, item != NULL, listing, error);
    }
    source_close(&run);
    return code;
}

ckptd_code ckptd_copy(const char *path, const char *destination, const ckptd_copy_options *options,
                      ckptd_listing **copy, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    clear(copy);
    ckptd_copy_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_copy_options", error));
    TRY(begin(path, &chosen.hooks, error));
    split_path made;
    TRY(copying_run(path, destination, &chosen, &made, error));
    return copy != NULL ? list_one(&made, copy, error) : CKPTD_OK;
}

ckptd_code ckptd_label(const char *path, const char *label_name, const ckptd_label_options *options,
                       ckptd_listing **labelled, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    clear(labelled);
    ckptd_label_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_label_options", error));
    TRY(begin(path, &chosen.hooks, error));
    source run;
    catalog_item *item = NULL;
    ckptd_code code = labelling_set(path, label_name, &chosen, &run, &item, error);
    if (code == CKPTD_OK && labelled != NULL) {
        code = list_make(&run, &item, 1, labelled, error);
    }
    source_close(&run);
    return code;
}

ckptd_code ckptd_unlabel(const char *run, const char *label_name, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(begin(run, &(ckptd_hooks){0}, error));
    return labelling_remove(run, label_name, error);
}
