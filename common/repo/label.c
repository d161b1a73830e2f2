#include "common/repo/label.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/fs/file.h"
#include "common/util/size.h"

#define NAME_DRAFT "link"
#define FILE_SUFFIX ".ckptd-label"

/* A label's file has these as %XX in its name: FAT and SMB refuse all but the first. */
#define ESCAPED "%\"*:<>?\\|"

/* False if the name would be too long. */
static bool name_file(const char *name, entry_name *file_name)
{
    size_t used = 0;
    for (; *name != '\0' && used + 3 + sizeof FILE_SUFFIX <= sizeof file_name->text; name++) {
        const bool is_escaped = strchr(ESCAPED, *name) != NULL;
        used += (size_t)snprintf(file_name->text + used, sizeof file_name->text - used,
                                 is_escaped ? "%%%02X" : "%c", *name);
    }
    snprintf(file_name->text + used, sizeof file_name->text - used, FILE_SUFFIX);
    return *name == '\0';
}

/* Accepts exactly what name_file writes. */
static bool parse_file_name(const char *file_name, entry_name *name)
{
    const size_t length = strlen(file_name);
    if (length <= strlen(FILE_SUFFIX) ||
        strcmp(file_name + length - strlen(FILE_SUFFIX), FILE_SUFFIX) != 0) {
        return false;
    }
    size_t used = 0;
    for (size_t at = 0; at < length - strlen(FILE_SUFFIX); at++) {
        char next = file_name[at];
        if (next == '%') {
            const char digits[] = {file_name[at + 1], file_name[at + 2], '\0'};
            next = (char)strtol(digits, NULL, 16);
            at += 2;
        }
        name->text[used++] = next;
    }
    name->text[used] = '\0';
    entry_name again;
    return name_file(name->text, &again) && strcmp(again.text, file_name) == 0;
}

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

/* CKPTD_ERR_NOT_FOUND unless the label has a file that holds a plain name. */
static ckptd_code read_file(const folder *run, const char *name, entry_name *target,
                            ckptd_error *error)
{
    entry_name file_name;
    entry_name text = {""};
    if (name_file(name, &file_name)) {
        file opened;
        uint64_t size_bytes = 0;
        TRY(file_open(run, file_name.text, &opened, &size_bytes, error));
        const ckptd_code code =
            file_read(&opened, text.text, size_min(size_bytes, NAME_MAX), 0, error);
        file_close(&opened);
        TRY(code);
    }
    text.text[strcspn(text.text, "\r\n")] = '\0';
    const char *sibling = plain_name(text.text);
    if (sibling == NULL) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s has no label '%s'", run->path, name);
    }
    *target = name_entry(sibling);
    return CKPTD_OK;
}

ckptd_code label_read(const folder *run, const char *name, entry_name *target, ckptd_error *error)
{
    char text[PATH_MAX];
    *target = (entry_name){""};
    const ckptd_code code = folder_read_link(run, name, text, sizeof text, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return read_file(run, name, target, error);
    }
    TRY(code);
    const char *sibling = plain_name(text);
    if (sibling != NULL) {
        *target = name_entry(sibling);
    }
    return CKPTD_OK;
}

ckptd_code label_probe(const folder *run, const char *name, bool *is_label, ckptd_error *error)
{
    entry_name target;
    const ckptd_code code = label_read(run, name, &target, error);
    *is_label = target.text[0] != '\0';
    return code;
}

static ckptd_code add(label_list *list, const char *name, const char *target, bool is_label,
                      ckptd_error *error)
{
    const label next = {arena_strdup(&list->names, name), arena_strdup(&list->names, target),
                        is_label};
    if (next.name == NULL || next.target == NULL || !array_push(list, next)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

ckptd_code label_list_add_file(const folder *run, const char *file_name, label_list *list,
                               ckptd_error *error)
{
    entry_name name;
    entry_name target;
    if (!parse_file_name(file_name, &name)) {
        return CKPTD_OK;
    }
    const ckptd_code code = read_file(run, name.text, &target, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return CKPTD_OK;
    }
    TRY(code);
    return add(list, name.text, target.text, true, error);
}

ckptd_code label_list_add(const folder *run, const char *name, label_list *list, bool *is_label,
                          ckptd_error *error)
{
    char text[PATH_MAX];
    TRY(folder_read_link(run, name, text, sizeof text, error));
    const char *sibling = strchr(name, '/') == NULL ? plain_name(text) : NULL;
    *is_label = sibling != NULL;
    return add(list, name, *is_label ? sibling : text, *is_label, error);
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
        } else if (inner == NULL && !children.items[i].is_folder) {
            code = label_list_add_file(run, name, list, error);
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

/* Where `name` is a level of `path`, at `start` or after; or NULL. */
static const char *find_level(const char *path, const char *start, const char *name)
{
    const size_t length = strlen(name);
    for (const char *at = start; (at = strstr(at, name)) != NULL; at++) {
        if ((at == path || at[-1] == '/') && (at[length] == '\0' || at[length] == '/')) {
            return at;
        }
    }
    return NULL;
}

static bool is_same_folder(const folder *run, const char *path, const char *name)
{
    struct stat reached;
    struct stat wanted;
    ckptd_error ignored;
    return folder_stat(run, path, &reached, &ignored) == CKPTD_OK &&
           folder_stat(run, name, &wanted, &ignored) == CKPTD_OK &&
           reached.st_dev == wanted.st_dev && reached.st_ino == wanted.st_ino;
}

/* The daemon may see other mounts than whoever made the link, so it cannot always follow it. A link
 * that merely mentions the folder's name therefore counts too. */
static bool leads_to(const folder *run, const label *link, const char *target)
{
    return find_level(link->target, link->target, target) != NULL ||
           is_same_folder(run, name_in(link->name, "").text, target);
}

const label *label_list_find_keeper(const folder *run, const label_list *list, const char *target,
                                    const char *except)
{
    const label *labels = NULL;
    const size_t count = label_list_find(list, target, &labels);
    for (size_t i = 0; labels != NULL && i < count; i++) {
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

static ckptd_code set_file(const folder *run, const char *draft, const char *name,
                           const char *target, ckptd_error *error)
{
    entry_name file_name;
    if (!name_file(name, &file_name)) {
        return error_suffix(error, ", and the name is too long for a file in its place");
    }
    char text[NAME_MAX + 2];
    snprintf(text, sizeof text, "%s\n", target);
    TRY(file_put(run, draft, text, strlen(text), true, error));
    return folder_rename(run, draft, file_name.text, error);
}

/* One that is not there is fine. */
static ckptd_code take_away(const folder *run, const char *draft, const char *name,
                            ckptd_error *error)
{
    struct stat status;
    const ckptd_code code = folder_stat(run, name, &status, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return CKPTD_OK;
    }
    TRY(code);
    TRY(folder_rename(run, name, draft, error));
    return folder_remove(run, draft, error);
}

static ckptd_code remove_file(const folder *run, const char *draft, const char *name,
                              ckptd_error *error)
{
    entry_name file_name;
    return name_file(name, &file_name) ? take_away(run, draft, file_name.text, error) : CKPTD_OK;
}

ckptd_code label_set(const folder *run, const char *work_path, const char *name, const char *target,
                     ckptd_error *error)
{
    const inner_path draft = name_in(work_path, NAME_DRAFT);
    TRY(folder_remove(run, draft.text, error));
    const ckptd_code code = folder_make_link(run, draft.text, target, error);
    if (code == CKPTD_ERR_UNSUPPORTED) {
        return set_file(run, draft.text, name, target, error);
    }
    TRY(code);
    TRY(folder_rename(run, draft.text, name, error));
    return remove_file(run, draft.text, name, error); /* of a run that came from such a disk */
}

ckptd_code label_remove(const folder *run, const char *work_path, const char *name,
                        ckptd_error *error)
{
    const inner_path draft = name_in(work_path, NAME_DRAFT);
    struct stat status;
    TRY(remove_file(run, draft.text, name, error));
    const ckptd_code code = folder_stat(run, name, &status, error);
    if (code == CKPTD_OK && S_ISLNK(status.st_mode)) {
        return take_away(run, draft.text, name, error);
    }
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

ckptd_code label_redirect(const folder *run, const char *work_path, const label *link,
                          const char *from, const char *to, ckptd_error *error)
{
    const char *target = link->target;
    const char *slash = strrchr(link->name, '/');
    const int home_length = slash != NULL ? (int)(slash + 1 - link->name) : 0;
    char text[2 * PATH_MAX];
    const char *at = target;
    for (; (at = find_level(target, at, from)) != NULL; at++) {
        snprintf(text, sizeof text, "%.*s%.*s%s", target[0] == '/' ? 0 : home_length, link->name,
                 (int)(at - target), target, from);
        if (is_same_folder(run, text, from)) {
            break;
        }
    }
    if (at == NULL) {
        return CKPTD_OK;
    }
    const inner_path draft = name_in(work_path, NAME_DRAFT);
    snprintf(text, sizeof text, "%.*s%s%s", (int)(at - target), target, to, at + strlen(from));
    TRY(folder_remove(run, draft.text, error));
    TRY(folder_make_link(run, draft.text, text, error));
    TRY(folder_rename(run, draft.text, link->name, error));
    folder home;
    snprintf(text, sizeof text, "%.*s.", home_length, link->name);
    TRY(folder_open_in(run, text, &home, error));
    const ckptd_code code = folder_sync(&home, error);
    folder_close(&home);
    return code;
}
