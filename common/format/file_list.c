#include "common/format/file_list.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/format/required_file.h"
#include "common/format/side_edits.h"
#include "common/util/pages.h"

#define READ_BYTES MIB

typedef struct lister {
    file_list *list;
    uint32_t rank;
} lister;

static ckptd_code add(const lister *self, const char *name, file_record record, file_kind kind,
                      ckptd_error *error)
{
    const listed_file next = {arena_strdup(&self->list->names, name), record, self->rank, kind};
    if (next.name == NULL || !array_push(self->list, next)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

/* Nearly all lines are tensors', and those are not parsed. */
static ckptd_code add_line(void *context, const char *line, size_t length, ckptd_error *error)
{
    static const char tensor_start[] = "{\"tensor\":";
    const lister *self = context;
    if (strncmp(line, tensor_start, strlen(tensor_start)) == 0) {
        return CKPTD_OK;
    }
    cJSON *object = NULL;
    TRY(json_parse(line, length, CKPTD_ERR_DAMAGED, &object, error));
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    if (json_find(object, "pack") != NULL) {
        const pack_line pack = pack_line_read(&in, object);
        if (in.code == CKPTD_OK) {
            in.code = add(self, pack_line_name(&pack, self->rank).text, pack.record,
                          pack.path == NULL ? FILE_KIND_PACK : FILE_KIND_STOCK, error);
        }
    } else if (json_find(object, "file") != NULL) {
        const char *name = side_file_read_name(&in, object);
        const file_record record = checksum_read_record(&in, object);
        if (in.code == CKPTD_OK) {
            in.code = add(self, name, record, FILE_KIND_SIDE, error);
        }
    }
    cJSON_Delete(object);
    return in.code;
}

ckptd_code file_list_add_rank(file_list *list, store checkpoint, const manifest *root,
                              uint32_t rank, ckptd_error *error)
{
    if (rank >= root->meta.ranks) {
        return CKPTD_OK;
    }
    lister self = {list, rank};
    TRY(add(&self, name_index(rank).text, root->indexes[rank], FILE_KIND_INDEX, error));
    const size_t count = list->count;
    file_record found;
    const ckptd_code code =
        index_scan(checkpoint, rank, &root->indexes[rank], add_line, &self, &found, error);
    if (code != CKPTD_OK) {
        list->count = count;
    }
    return code;
}

ckptd_code file_list_add_all(file_list *list, store checkpoint, const manifest *root,
                             ckptd_error *error)
{
    for (uint32_t rank = 0; rank < root->meta.ranks; rank++) {
        const ckptd_code code = file_list_add_rank(list, checkpoint, root, rank, error);
        if (code != CKPTD_ERR_DAMAGED && code != CKPTD_ERR_IO) {
            TRY(code);
        }
    }
    return CKPTD_OK;
}

const listed_file *file_list_find_name(const file_list *list, const char *name)
{
    for (size_t i = 0; i < list->count; i++) {
        if (strcmp(list->items[i].name, name) == 0) {
            return &list->items[i];
        }
    }
    return NULL;
}

const listed_file *file_list_find_record(const file_list *list, uint32_t rank,
                                         const file_record *record)
{
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i].rank == rank && file_record_equal(&list->items[i].record, record)) {
            return &list->items[i];
        }
    }
    return NULL;
}

void file_list_free(file_list *list)
{
    free(list->items);
    arena_free(&list->names);
    *list = (file_list){0};
}

static ckptd_code skip_line(void *context, const char *line, size_t length, ckptd_error *error)
{
    (void)context;
    (void)line;
    (void)length;
    (void)error;
    return CKPTD_OK;
}

ckptd_code listed_file_check(store checkpoint, const listed_file *listed, ckptd_error *error)
{
    file_record record = listed->record;
    if (listed->kind == FILE_KIND_SIDE) {
        bool is_edited = false;
        return side_edits_check(checkpoint, listed->name, &record, &is_edited, error);
    }
    uint32_t rank = 0;
    if (listed->kind == FILE_KIND_INDEX && name_parse_index(listed->name, &rank)) {
        /* By lines, so that a huge file is refused at once. */
        return index_scan(checkpoint, rank, &listed->record, skip_line, NULL, &record, error);
    }
    const file_pass pass = {.buffer = pages_allocate(READ_BYTES),
                            .read_bytes = READ_BYTES,
                            .bypasses_cache = listed->kind != FILE_KIND_INDEX};
    if (pass.buffer == NULL) {
        return error_no_memory(error);
    }
    const ckptd_code code = required_file_check(checkpoint, listed->name, &record, &pass, error);
    munmap(pass.buffer, READ_BYTES);
    return code;
}
