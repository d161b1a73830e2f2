#include "common/repo/label.h"

#include <stdlib.h>
#include <string.h>

#include "common/format/names.h"
#include "common/util/size.h"

#define NAME_DRAFT "link"

/* Cuts "./name/" down to "name", as a shell's completion writes it. NULL for any other path. */
static const char *plain_name(char *target)
{
    char *name = strncmp(target, "./", 2) == 0 ? target + 2 : target;
    const size_t length = strcspn(name, "/");
    if (length == 0 || name[0] == '.' || name[length + strspn(name + length, "/")] != '\0') {
        return NULL;
    }
    name[length] = '\0';
    return name;
}

ckptd_code label_probe(const folder *run, const char *name, bool *is_label, ckptd_error *error)
{
    char text[PATH_MAX];
    TRY(folder_read_link(run, name, text, sizeof text, error));
    *is_label = plain_name(text) != NULL;
    return CKPTD_OK;
}

ckptd_code label_list_add(const folder *run, const char *name, label_list *list, bool *is_label,
                          ckptd_error *error)
{
    char text[PATH_MAX];
    TRY(folder_read_link(run, name, text, sizeof text, error));
    const char *sibling = strchr(name, '/') == NULL ? plain_name(text) : NULL;
    *is_label = sibling != NULL;
    const label next = {arena_strdup(&list->names, name),
                        arena_strdup(&list->names, *is_label ? sibling : text), *is_label};
    if (next.name == NULL || next.target == NULL || !array_push(list, next)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

ckptd_code label_list_add_all(const folder *run, const char *inner, label_list *list,
                              ckptd_error *error)
{
    folder opened;
    folder_items children;
    TRY(folder_open_in(run, inner != NULL ? inner : ".", &opened, error));
    ckptd_code code = folder_list(&opened, &children, error);
    folder_close(&opened);
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        const char *name = children.items[i].name;
        bool is_label = false;
        if (children.items[i].is_link) {
            code = label_list_add(run, inner != NULL ? name_in(inner, name).text : name, list,
                                  &is_label, error);
        }
        if (code == CKPTD_ERR_NOT_FOUND) {
            code = CKPTD_OK;
        }
    }
    folder_items_free(&children);
    return code;
}

static int compare_to_target(const label *link, const char *target)
{
    return link->is_label ? strcmp(link->target, target) : -1;
}

static int compare_labels(const void *left, const void *right)
{
    const label *a = left;
    const label *b = right;
    if (a->is_label != b->is_label) {
        return COMPARE(a->is_label, b->is_label);
    }
    const int order = strcmp(a->target, b->target);
    return order != 0 ? order : strcmp(a->name, b->name);
}

void label_list_sort(label_list *list)
{
    if (list->count > 1) {
        qsort(list->items, list->count, sizeof *list->items, compare_labels);
    }
}

void label_list_free(label_list *list)
{
    free(list->items);
    arena_free(&list->names);
    *list = (label_list){0};
}

size_t label_list_find(const label_list *list, const char *target, const label **first)
{
    size_t low = 0;
    for (size_t high = list->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (compare_to_target(&list->items[middle], target) < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    size_t end = low;
    while (end < list->count && compare_to_target(&list->items[end], target) == 0) {
        end++;
    }
    *first = end > low ? &list->items[low] : NULL;
    return end - low;
}

static bool has_level(const char *path, const char *name)
{
    const size_t length = strlen(name);
    for (const char *at = path; (at = strstr(at, name)) != NULL; at++) {
        if ((at == path || at[-1] == '/') && (at[length] == '\0' || at[length] == '/')) {
            return true;
        }
    }
    return false;
}

/* The daemon may see other mounts than whoever made the link, so it cannot always follow it. A link
 * that merely mentions the folder's name therefore counts too. */
static bool leads_to(const folder *run, const label *link, const char *target)
{
    struct stat reached;
    struct stat wanted;
    ckptd_error ignored;
    return has_level(link->target, target) ||
           (folder_stat(run, name_in(link->name, "").text, &reached, &ignored) == CKPTD_OK &&
            folder_stat(run, target, &wanted, &ignored) == CKPTD_OK &&
            reached.st_dev == wanted.st_dev && reached.st_ino == wanted.st_ino);
}

const label *label_list_find_keeper(const folder *run, const label_list *list, const char *target,
                                    const char *except)
{
    const label *labels = NULL;
    const size_t count = label_list_find(list, target, &labels);
    for (size_t i = 0; i < count; i++) {
        if (except == NULL || strcmp(labels[i].name, except) != 0) {
            return &labels[i];
        }
    }
    for (size_t i = 0; i < list->count && !list->items[i].is_label; i++) {
        if (leads_to(run, &list->items[i], target)) {
            return &list->items[i];
        }
    }
    return NULL;
}

ckptd_code label_set(const folder *run, const char *work_path, const char *name, const char *target,
                     ckptd_error *error)
{
    const inner_path draft = name_in(work_path, NAME_DRAFT);
    TRY(folder_remove(run, draft.text, error));
    TRY(folder_make_link(run, draft.text, target, error));
    return folder_rename(run, draft.text, name, error);
}

ckptd_code label_remove(const folder *run, const char *work_path, const char *name,
                        ckptd_error *error)
{
    const inner_path discarded = name_in(work_path, NAME_DISCARDED);
    TRY(folder_remove(run, discarded.text, error));
    TRY(folder_rename(run, name, discarded.text, error));
    return folder_remove(run, discarded.text, error);
}
