#include "common/interop/lone_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/format/names.h"
#include "common/interop/stock_frame.h"
#include "common/util/size.h"

/* More than the index of the most tensors with the longest names takes. */
#define MAX_INDEX_BYTES (512 * MIB)

bool lone_file_is_marked(const char *path)
{
    char start[STOCK_FRAME_MARK_BYTES] = "";
    struct stat status;
    ckptd_error ignored;
    return folder_stat_path(path, &status, &ignored) == CKPTD_OK && S_ISREG(status.st_mode) &&
           file_peek(path, start, sizeof start) > 0 &&
           stock_frame_read_mark(start).format != CKPTD_NO_FORMAT;
}

static ckptd_code read_index(lone_file *self, ckptd_error *error)
{
    char start[STOCK_FRAME_MARK_BYTES] = "";
    TRY(file_read(&self->input, start, size_min(sizeof start, self->size_bytes), 0, error));
    const stock_mark mark = self->mark = stock_frame_read_mark(start);
    if (mark.format == CKPTD_NO_FORMAT) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, "ckptd did not write %s", self->path);
    }
    if (mark.index_bytes > MAX_INDEX_BYTES ||
        !size_fits(mark.index_offset, mark.index_bytes, self->size_bytes)) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "%s is damaged: it is cut short, or its index is not where it says",
                         self->path);
    }
    char *room = malloc(mark.index_bytes + 1);
    if (room == NULL) {
        return error_no_memory(error);
    }
    ckptd_code code = file_read(&self->input, room, mark.index_bytes, mark.index_offset, error);
    if (code == CKPTD_OK && stock_frame_decode_index(mark.format, room, mark.index_bytes,
                                                     &self->index, error) != CKPTD_OK) {
        code = error_prefix(error, "the index in %s%s", self->path,
                            error->code == CKPTD_ERR_DAMAGED ? " is damaged" : "");
    }
    free(room);
    return code;
}

static ckptd_code open_input(lone_file *self, ckptd_error *error)
{
    char real[PATH_MAX];
    TRY(folder_resolve_path(self->path, real, error));
    char *slash = strrchr(real, '/');
    *slash = '\0';
    TRY(folder_open(slash == real ? "/" : real, &self->parent, error));
    return file_open(&self->parent, slash + 1, &self->input, &self->size_bytes, error);
}

ckptd_code lone_file_open(const char *path, lone_file **opened, ckptd_error *error)
{
    lone_file *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->parent.fd = self->input.fd = -1;
    snprintf(self->path, sizeof self->path, "%s", path);
    if (open_input(self, error) != CKPTD_OK || read_index(self, error) != CKPTD_OK) {
        lone_file_close(self);
        return error_code(error);
    }
    *opened = self;
    return CKPTD_OK;
}

void lone_file_close(lone_file *opened)
{
    if (opened != NULL) {
        file_close(&opened->input);
        folder_close(&opened->parent);
        buffer_free(&opened->index);
        free(opened);
    }
}

static ckptd_code open_object(store_object *opened, ckptd_error *error)
{
    lone_file *self = opened->from.context;
    if (strcmp(opened->key, LONE_FILE_CONTENTS) == 0) {
        opened->state = &self->input;
        opened->size_bytes = self->size_bytes;
        opened->preferred_read_bytes = self->input.preferred_bytes;
    } else if (strcmp(opened->key, name_index(0).text) == 0) {
        opened->state = &self->index;
        opened->size_bytes = self->index.size;
    } else {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s has no '%s'", self->path, opened->key);
    }
    return CKPTD_OK;
}

static ckptd_code read_object(const store_object *opened, void *data, size_t size_bytes,
                              uint64_t offset, ckptd_error *error)
{
    const lone_file *self = opened->from.context;
    if (opened->state == &self->index) {
        memcpy(data, self->index.data + offset, size_bytes);
        return CKPTD_OK;
    }
    TRY(file_read(&self->input, data, size_bytes, offset, error));
    const stock_mark *mark = &self->mark;
    const uint64_t from = size_max(offset, mark->index_offset);
    const uint64_t to = size_min(offset + size_bytes, mark->index_offset + mark->index_bytes);
    if (from < to) {
        memset((char *)data + (from - offset), ' ', to - from);
    }
    return CKPTD_OK;
}

static void close_object(store_object *opened)
{
    (void)opened;
}

store lone_file_store(lone_file *opened)
{
    static const store_backend backend = {
        .open = open_object, .read = read_object, .close = close_object};
    return (store){&backend, opened, opened->path, true};
}
