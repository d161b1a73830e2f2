#include "client/lib/export/tensor_writer.h"

#include <stdlib.h>

#include "common/codec/chunk.h"
#include "common/reader/reader.h"
#include "common/tensor/convert.h"
#include "common/util/hooks.h"
#include "common/util/size.h"

#define WINDOW_BYTES (8 * CHUNK_BYTES)
#define CONVERTED_BYTES MIB

enum { MAX_SLICES = 1024 };

/* Consecutive elements of one weight. */
typedef struct slice {
    const weight *of;
    uint64_t start;
    uint64_t count;
} slice;

struct tensor_writer {
    ckptd_reader *reader;
    const ckptd_hooks *hooks;
    uint64_t done_bytes;
    uint64_t total_bytes;
    const file *to;
    uint64_t offset;

    size_t slice_count;
    size_t used_bytes;
    slice slices[MAX_SLICES];
    ckptd_tensor requests[MAX_SLICES];
    char window[WINDOW_BYTES];
    char converted[CONVERTED_BYTES];
};

tensor_writer *tensor_writer_create(ckptd_reader *reader, const ckptd_hooks *hooks,
                                    uint64_t total_bytes)
{
    tensor_writer *self = calloc(1, sizeof *self);
    if (self != NULL) {
        self->reader = reader;
        self->hooks = hooks;
        self->total_bytes = total_bytes;
    }
    return self;
}

static ckptd_code append(tensor_writer *self, const void *data, size_t size_bytes,
                         ckptd_error *error)
{
    TRY(file_write(self->to, data, size_bytes, self->offset, error));
    self->offset += size_bytes;
    self->done_bytes += size_bytes;
    return CKPTD_OK;
}

static ckptd_code append_slice(tensor_writer *self, const slice *which, const char *data,
                               ckptd_error *error)
{
    const ckptd_dtype from = which->of->entry->dtype;
    const ckptd_dtype to = which->of->dtype;
    if (from == to) {
        return append(self, data, which->count * ckptd_dtype_size(to), error);
    }
    const size_t most = CONVERTED_BYTES / sizeof(double);
    for (size_t done = 0; done < which->count; done += most) {
        const size_t some = size_min(most, which->count - done);
        if (!convert_floats(from, data + done * ckptd_dtype_size(from), some, to,
                            self->converted)) {
            return error_set(error, CKPTD_ERR_INVALID,
                             "'%.500s' holds a value that would become infinite as %s: choose a "
                             "dtype with a wider range, or none",
                             which->of->name, ckptd_dtype_name(to));
        }
        TRY(append(self, self->converted, some * ckptd_dtype_size(to), error));
    }
    return CKPTD_OK;
}

static ckptd_code flush(tensor_writer *self, ckptd_error *error)
{
    TRY(hooks_check(self->hooks, error));
    TRY(reader_read(self->reader, self->requests, self->slice_count, NULL, error));
    for (size_t i = 0; i < self->slice_count; i++) {
        TRY(append_slice(self, &self->slices[i], self->requests[i].data, error));
    }
    self->slice_count = self->used_bytes = 0;
    if (self->hooks->progress != NULL) {
        self->hooks->progress(self->hooks->user, self->done_bytes, self->total_bytes);
    }
    return CKPTD_OK;
}

/* Slices start at multiples of the window, so that no chunk of a whole tensor is decoded twice. */
static ckptd_code queue(tensor_writer *self, const weight *item, uint64_t start_bytes,
                        ckptd_error *error)
{
    const ckptd_entry *entry = item->entry;
    const size_t size_bytes = size_min(WINDOW_BYTES, entry->size_bytes - start_bytes);
    if (self->slice_count == MAX_SLICES || size_bytes > WINDOW_BYTES - self->used_bytes) {
        TRY(flush(self, error));
    }
    const size_t element_bytes = ckptd_dtype_size(entry->dtype);
    slice *next = &self->slices[self->slice_count];
    *next = (slice){item, start_bytes / element_bytes, size_bytes / element_bytes};
    const bool is_whole = size_bytes == entry->size_bytes;
    self->requests[self->slice_count++] = (ckptd_tensor){
        .struct_size = sizeof(ckptd_tensor),
        .name = entry->name,
        .dtype = entry->dtype,
        .ndim = entry->ndim,
        .shape = entry->shape,
        .data = self->window + self->used_bytes,
        .size_bytes = size_bytes,
        .part = is_whole ? CKPTD_WHOLE : CKPTD_RANGE,
        .part_offset = is_whole ? NULL : &next->start,
        .part_extent = is_whole ? NULL : &next->count,
    };
    self->used_bytes += size_round_up(size_bytes, sizeof(double));
    return CKPTD_OK;
}

ckptd_code tensor_writer_write(tensor_writer *self, const weight *items, size_t count,
                               const file *to, uint64_t offset, ckptd_error *error)
{
    self->to = to;
    self->offset = offset;
    for (size_t i = 0; i < count; i++) {
        for (uint64_t at = 0; at < items[i].entry->size_bytes; at += WINDOW_BYTES) {
            TRY(queue(self, &items[i], at, error));
        }
    }
    return flush(self, error);
}

void tensor_writer_free(tensor_writer *self)
{
    free(self);
}
