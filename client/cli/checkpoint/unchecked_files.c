#include "client/cli/checkpoint/unchecked_files.h"

#include <fnmatch.h>
#include <stdio.h>

#include "client/cli/ui/output.h"
#include "common/interop/lone_file.h"
#include "common/util/size.h"

static bool has_stock_name(const char *name)
{
    static const char *const patterns[] = {"*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.bin"};
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        if (fnmatch(patterns[i], name, FNM_PERIOD) == 0) {
            return true;
        }
    }
    return false;
}

static void mention(const char *parent, const char *name, bool is_of_files)
{
    char path[PATH_MAX + NAME_MAX + 1];
    snprintf(path, sizeof path, "%s/%s", parent, name);
    const bool is_marked = lone_file_is_marked(path);
    if (is_marked && !is_of_files) {
        output_diagnostic("%s is no part of the run, and is checked only if you give its path",
                          path);
    } else if (!is_marked && is_of_files && has_stock_name(name)) {
        output_diagnostic("%s has no hashes to check: ckptd did not write it, or its start is lost",
                          path);
    }
}

void unchecked_files_mention(const char *path, const ckptd_listing *listing)
{
    const ckptd_info *first = ckptd_listing_get(listing, 0);
    folder parent;
    folder_items children;
    ckptd_error ignored;
    if (first == NULL || first->membership == CKPTD_ALONE ||
        folder_open(path, &parent, &ignored) != CKPTD_OK) {
        return;
    }
    if (folder_list(&parent, &children, &ignored) == CKPTD_OK) {
        for (size_t i = 0; i < children.count; i++) {
            if (!children.items[i].is_folder && !children.items[i].is_link) {
                mention(path, children.items[i].name, first->kind == CKPTD_LONE_FILE);
            }
        }
        folder_items_free(&children);
    }
    folder_close(&parent);
}
