#include "client/lib/read/pieces.h"

#include <stdlib.h>
#include <string.h>

#include "proto/codec/chunk.h"
#include "proto/format/tensor.h"

enum { MISMATCHES_SHOWN = 12 };

static bool same_layout(const ckptd_tensor *tensor, const ckptd_entry *entry)
{
    return tensor->dtype == entry->dtype && tensor->ndim == entry->ndim &&
           (entry->ndim == 0 ||
            memcmp(tensor->shape, entry->shape, entry->ndim * sizeof *entry->shape) == 0);
}

static void add_mismatch(const ckptd_tensor *tensor, const stored_tensor *stored,
                         ckptd_error *error)
{
    if (stored == NULL) {
        error_format_suffix(error, "\n  '%s' is not in it", tensor->name);
        return;
    }
    const ckptd_entry *entry = &stored->entry;
    error_format_suffix(error, "\n  '%s' is %s there and %s here", tensor->name,
                        tensor_describe(entry->dtype, entry->ndim, entry->shape).text,
                        tensor_describe(tensor->dtype, tensor->ndim, tensor->shape).text);
}

static ckptd_code check_request(const contents *index, const char *path,
                                const ckptd_tensor *tensors, size_t count, ckptd_error *error)
{
    size_t mismatches = 0;
    for (size_t i = 0; i < count; i++) {
        const ckptd_tensor *tensor = &tensors[i];
        TRY(tensor_check(tensor, false, error));
        if (tensor->part == CKPTD_BOX && tensor_check(tensor, true, error) != CKPTD_OK) {
            return error_set(error, CKPTD_ERR_UNSUPPORTED,
                             "tensor '%s': a part is read as a CKPTD_RANGE, not a box",
                             tensor->name);
        }
        const stored_tensor *stored = contents_find(index, tensor->name);
        if (stored != NULL && same_layout(tensor, &stored->entry)) {
            continue;
        }
        if (mismatches++ == 0) {
            error_format(error, CKPTD_ERR_MISMATCH,
                         "%s does not match the tensors asked for:", path);
        }
        if (mismatches <= MISMATCHES_SHOWN) {
            add_mismatch(tensor, stored, error);
        }
    }
    if (mismatches > MISMATCHES_SHOWN) {
        error_format_suffix(error, "\n  and %zu more", mismatches - MISMATCHES_SHOWN);
    }
    return mismatches == 0 ? CKPTD_OK : error_code(error);
}

/* The pieces for bytes [start, end) of a stored tensor. */
static bool add_pieces(const contents *index, const stored_tensor *stored,
                       const ckptd_tensor *tensor, uint64_t start, uint64_t end, piece_list *list)
{
    for (uint64_t at = start; at < end;) {
        const uint64_t number = at / CHUNK_BYTES;
        const uint64_t chunk_start = number * CHUNK_BYTES;
        const uint64_t chunk_end = size_min(chunk_start + CHUNK_BYTES, stored->entry.size_bytes);
        const piece next = {
            .chunk = &index->chunks.items[stored->first_chunk + number],
            .entry = &stored->entry,
            .tensor = tensor,
            .target = tensor == NULL ? NULL : (char *)tensor->data + (at - start),
            .raw_offset = chunk_start,
            .raw_bytes = (uint32_t)(chunk_end - chunk_start),
            .skip_bytes = (uint32_t)(at - chunk_start),
            .take_bytes = (uint32_t)(size_min(chunk_end, end) - at),
        };
        if (!array_push(list, next)) {
            return false;
        }
        at += next.take_bytes;
    }
    return true;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_targets(const void *left, const void *right)
{
    return COMPARE((uintptr_t)((const piece *)left)->target,
                   (uintptr_t)((const piece *)right)->target);
}

static int compare_places(const void *left, const void *right)
{
    const chunk_place *a = ((const piece *)left)->chunk;
    const chunk_place *b = ((const piece *)right)->chunk;
    return a->pack != b->pack ? COMPARE(a->pack, b->pack) : COMPARE(a->offset, b->offset);
}

static void sort(piece_list *list, int (*compare)(const void *, const void *))
{
    if (list->count > 1) {
        qsort(list->items, list->count, sizeof *list->items, compare);
    }
}

/* The same bytes bound for the same memory are read once. Different ones would race. */
static ckptd_code merge_ties(piece_list *list, ckptd_error *error)
{
    sort(list, compare_targets);
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        const piece *next = &list->items[i];
        const piece *last = kept == 0 ? NULL : &list->items[kept - 1];
        if (last == NULL || (uintptr_t)last->target + last->take_bytes <= (uintptr_t)next->target) {
            list->items[kept++] = *next;
        } else if (last->target != next->target || last->take_bytes != next->take_bytes ||
                   last->skip_bytes != next->skip_bytes ||
                   !hash_equal(last->chunk->hash, next->chunk->hash)) {
            return error_set(error, CKPTD_ERR_MISMATCH,
                             "'%s' and '%s' share memory here, but are not the same tensor in the "
                             "checkpoint",
                             last->entry->name, next->entry->name);
        }
    }
    list->count = kept;
    return CKPTD_OK;
}

static void finish(piece_list *list)
{
    sort(list, compare_places);
    for (size_t i = 0; i < list->count; i++) {
        list->raw_bytes += list->items[i].raw_bytes;
    }
}

ckptd_code pieces_for_tensors(const contents *index, const char *path, const ckptd_tensor *tensors,
                              size_t count, piece_list *list, ckptd_error *error)
{
    *list = (piece_list){0};
    TRY(check_request(index, path, tensors, count, error));
    for (size_t i = 0; i < count; i++) {
        const ckptd_tensor *tensor = &tensors[i];
        if (tensor->data == NULL && tensor->size_bytes > 0) {
            return error_set(error, CKPTD_ERR_INVALID, "tensor '%s': its data is NULL",
                             tensor->name);
        }
        const uint64_t start = tensor->part == CKPTD_RANGE
                                   ? tensor->part_offset[0] * ckptd_dtype_size(tensor->dtype)
                                   : 0;
        if (!add_pieces(index, contents_find(index, tensor->name), tensor, start,
                        start + tensor->size_bytes, list)) {
            return error_no_memory(error);
        }
    }
    TRY(merge_ties(list, error));
    finish(list);
    return CKPTD_OK;
}

ckptd_code pieces_for_all(const contents *index, piece_list *list, ckptd_error *error)
{
    *list = (piece_list){0};
    for (size_t i = 0; i < index->tensors.count; i++) {
        const stored_tensor *stored = &index->tensors.items[i];
        if (stored->entry.alias_of == NULL &&
            !add_pieces(index, stored, NULL, 0, stored->entry.size_bytes, list)) {
            return error_no_memory(error);
        }
    }
    finish(list);
    return CKPTD_OK;
}
