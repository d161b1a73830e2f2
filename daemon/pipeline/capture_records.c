#include "daemon/pipeline/capture_records.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/store/posix.h"

#define RECORD_PREFIX FILE_DRAFT_PREFIX "record-"

short_name capture_record_name(uint32_t rank, uint64_t number)
{
    short_name name;
    snprintf(name.text, sizeof name.text, RECORD_PREFIX "%" PRIu32 "-%" PRIu64, rank, number);
    return name;
}

ckptd_code capture_record_write(const folder *capture, const char *name, const buffer *index,
                                ckptd_error *error)
{
    folder record;
    TRY(folder_make_in(capture, name, &record, NULL, error));
    const ckptd_code code =
        file_put(&record, name_index(0).text, index->data, index->size, false, error);
    folder_close(&record);
    return code;
}

ckptd_code capture_record_read(const folder *capture, const char *name,
                               const index_entry_handlers *handlers, void *context,
                               ckptd_error *error)
{
    folder record;
    TRY(folder_open_in(capture, name, &record, error));
    const ckptd_code code =
        index_entry_read_all(posix_store(&record), 0, NULL, handlers, context, error);
    folder_close(&record);
    return code;
}

ckptd_code capture_records_check(const folder *capture, uint32_t rank, uint64_t count,
                                 ckptd_error *error)
{
    for (uint64_t number = 0; number < count; number++) {
        const short_name name = capture_record_name(rank, number);
        struct stat status;
        TRY(folder_stat(capture, name_in(name.text, name_index(0).text).text, &status, error));
    }
    return CKPTD_OK;
}

static ckptd_code keep_line(void *context, const pack_line *line, ckptd_error *error)
{
    capture_records *all = context;
    pack_line *kept = &all->items[all->count - 1].line;
    *kept = *line;
    kept->path = arena_strdup(&all->memory, line->path != NULL ? line->path : "");
    kept->key = arena_strdup(&all->memory, line->key);
    kept->stamp = arena_strdup(&all->memory, line->stamp);
    if (kept->path == NULL || kept->key == NULL || kept->stamp == NULL) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code add(const folder *capture, const char *name, capture_records *all,
                      ckptd_error *error)
{
    static const index_entry_handlers handlers = {.on_pack = keep_line};
    const capture_record next = {arena_strdup(&all->memory, name), {.path = ""}};
    if (next.name == NULL || !array_push(all, next)) {
        return error_no_memory(error);
    }
    return capture_record_read(capture, name, &handlers, all, error);
}

static int compare_paths(const void *left, const void *right)
{
    return strcmp(((const capture_record *)left)->line.path,
                  ((const capture_record *)right)->line.path);
}

ckptd_code capture_records_read(const folder *capture, capture_records *all, ckptd_error *error)
{
    *all = (capture_records){0};
    folder_items children;
    TRY(folder_list(capture, &children, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        const char *name = children.items[i].name;
        if (strncmp(name, RECORD_PREFIX, strlen(RECORD_PREFIX)) == 0) {
            code = add(capture, name, all, error);
        }
    }
    folder_items_free(&children);
    if (code == CKPTD_OK && all->count > 1) {
        qsort(all->items, all->count, sizeof *all->items, compare_paths);
    }
    return code;
}

/* If a path was written twice, a stamp may be too coarse to tell which file is there. */
const capture_record *capture_records_find_untouched(const capture_records *all, const char *path,
                                                     const struct stat *status)
{
    const capture_record wanted = {.line.path = path};
    const capture_record *found =
        all->count == 0 ? NULL
                        : bsearch(&wanted, all->items, all->count, sizeof wanted, compare_paths);
    if (found == NULL || (found > all->items && compare_paths(found - 1, found) == 0) ||
        (found + 1 < all->items + all->count && compare_paths(found + 1, found) == 0)) {
        return NULL;
    }
    return strcmp(found->line.stamp, stock_file_stamp(status).text) == 0 ? found : NULL;
}

const capture_record *capture_records_find_contents(const capture_records *all,
                                                    const file_record *contents)
{
    for (size_t i = 0; i < all->count; i++) {
        if (file_record_equal(&all->items[i].line.record, contents)) {
            return &all->items[i];
        }
    }
    return NULL;
}

void capture_records_free(capture_records *all)
{
    free(all->items);
    arena_free(&all->memory);
}
