/* Each tensor asked for is laid over each stored part of its name, and every chunk in which they
 * overlap becomes one read. The reads are sorted by target, to drop those of tied tensors, and then
 * by their place in the packs. All failures are the request's, or a lack of memory. */
#include "common/reader/read_plan.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/tensor/strided.h"
#include "common/tensor/tensor.h"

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

static ckptd_code check_request(const checkpoint_index *index, const char *path,
                                const ckptd_tensor *tensors, size_t count, ckptd_error *error)
{
    size_t mismatches = 0;
    for (size_t i = 0; i < count; i++) {
        const ckptd_tensor *tensor = &tensors[i];
        TRY(tensor_check(tensor, error));
        const stored_tensor *stored = checkpoint_index_find(index, tensor->name);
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

static chunk_read whole_chunk(const checkpoint_index *index, const stored_part *part,
                              uint64_t number)
{
    const uint32_t raw_bytes =
        (uint32_t)size_min(CHUNK_BYTES, part->size_bytes - number * CHUNK_BYTES);
    return (chunk_read){.chunk = &index->chunks.items[part->first_chunk + number],
                        .part = part,
                        .raw_offset = number * CHUNK_BYTES,
                        .raw_bytes = raw_bytes,
                        .take_bytes = raw_bytes};
}

overlap read_plan_overlap(const chunk_read *which, region *wanted)
{
    const size_t element_bytes = ckptd_dtype_size(which->tensor->dtype);
    *wanted = region_of(which->tensor);
    return (overlap){&which->part->held, wanted, which->raw_offset / element_bytes,
                     (which->raw_offset + which->raw_bytes) / element_bytes};
}

/* The chunks of one part that a tensor needs. It leaps over those between. */
static bool add_chunks(const checkpoint_index *index, const stored_part *part,
                       const ckptd_tensor *tensor, read_plan *plan)
{
    const size_t element_bytes = ckptd_dtype_size(tensor->dtype);
    const region all_wanted = region_of(tensor);
    overlap rest = {&part->held, &all_wanted, 0, part->size_bytes / element_bytes};
    while (overlap_seek(&rest)) {
        chunk_read next = whole_chunk(index, part, rest.next * element_bytes / CHUNK_BYTES);
        next.tensor = tensor;
        region wanted;
        overlap within = read_plan_overlap(&next, &wanted);
        overlap_run run;
        within.next = rest.next;
        rest.next = within.end;
        const bool overlaps = overlap_next(&within, &run);
        assert(overlaps);
        next.target = (char *)tensor->data + run.wanted_at * element_bytes;
        next.skip_bytes = (uint32_t)(run.stored_at * element_bytes - next.raw_offset);
        next.take_bytes = (uint32_t)(run.count * element_bytes);
        next.is_scattered = overlap_seek(&within);
        if (!array_push(plan, next)) {
            return false;
        }
    }
    return true;
}

static int compare_targets(const void *left, const void *right)
{
    return COMPARE((uintptr_t)((const chunk_read *)left)->target,
                   (uintptr_t)((const chunk_read *)right)->target);
}

static int compare_places(const void *left, const void *right)
{
    const chunk_place *a = ((const chunk_read *)left)->chunk;
    const chunk_place *b = ((const chunk_read *)right)->chunk;
    if (a->pack != b->pack) {
        return COMPARE(a->pack, b->pack);
    }
    return COMPARE(a->offset, b->offset);
}

static void sort(read_plan *plan, int (*compare)(const void *, const void *))
{
    if (plan->count > 1) {
        qsort(plan->items, plan->count, sizeof *plan->items, compare);
    }
}

static bool is_same_region(region a, region b)
{
    return a.first_element == b.first_element && a.run_elements == b.run_elements &&
           a.run_count == b.run_count && a.inner_elements == b.inner_elements &&
           a.outer_dims == b.outer_dims &&
           (a.outer_dims == 0 ||
            (memcmp(a.extent, b.extent, a.outer_dims * sizeof *a.extent) == 0 &&
             memcmp(a.shape, b.shape, a.outer_dims * sizeof *a.shape) == 0));
}

static bool is_same_order(const ckptd_tensor *a, const ckptd_tensor *b)
{
    strided of_a;
    strided of_b;
    if (!strided_of(a, &of_a)) {
        return !strided_of(b, &of_b);
    }
    return strided_of(b, &of_b) && a->data == b->data && strided_equal(&of_a, &of_b);
}

static bool is_same_delivery(const chunk_read *a, const chunk_read *b)
{
    return a->target == b->target && a->take_bytes == b->take_bytes &&
           a->skip_bytes == b->skip_bytes && hash_equal(a->chunk->hash, b->chunk->hash) &&
           a->is_scattered == b->is_scattered && is_same_order(a->tensor, b->tensor) &&
           (!a->is_scattered ||
            (a->raw_offset == b->raw_offset && is_same_region(a->part->held, b->part->held) &&
             is_same_region(region_of(a->tensor), region_of(b->tensor))));
}

/* The same bytes bound for the same memory are read once. Different ones would race. */
static ckptd_code merge_ties(read_plan *plan, ckptd_error *error)
{
    sort(plan, compare_targets);
    size_t kept = 0;
    for (size_t i = 0; i < plan->count; i++) {
        const chunk_read *next = &plan->items[i];
        const chunk_read *last = kept == 0 ? NULL : &plan->items[kept - 1];
        if (last == NULL || (uintptr_t)last->target + last->take_bytes <= (uintptr_t)next->target) {
            plan->items[kept++] = *next;
        } else if (!is_same_delivery(last, next)) {
            return error_set(error, CKPTD_ERR_MISMATCH,
                             "'%s' and '%s' share memory here, but are not the same tensor in the "
                             "checkpoint",
                             last->tensor->name, next->tensor->name);
        }
    }
    plan->count = kept;
    return CKPTD_OK;
}

static void finish(read_plan *plan)
{
    sort(plan, compare_places);
    for (size_t i = 0; i < plan->count; i++) {
        plan->raw_bytes += plan->items[i].raw_bytes;
    }
}

ckptd_code read_plan_for_tensors(const checkpoint_index *index, const char *path,
                                 const ckptd_tensor *tensors, size_t count, read_plan *plan,
                                 ckptd_error *error)
{
    *plan = (read_plan){0};
    TRY(check_request(index, path, tensors, count, error));
    for (size_t i = 0; i < count; i++) {
        const ckptd_tensor *tensor = &tensors[i];
        if (tensor->data == NULL && tensor->size_bytes > 0) {
            return error_set(error, CKPTD_ERR_INVALID, "tensor '%s': its data is NULL",
                             tensor->name);
        }
        for (size_t at = checkpoint_index_find(index, tensor->name)->last_part; at > 0;
             at = index->parts.items[at - 1].previous) {
            if (!add_chunks(index, &index->parts.items[at - 1], tensor, plan)) {
                return error_no_memory(error);
            }
        }
    }
    TRY(merge_ties(plan, error));
    finish(plan);
    return CKPTD_OK;
}

ckptd_code read_plan_for_all(const checkpoint_index *index, read_plan *plan, ckptd_error *error)
{
    *plan = (read_plan){0};
    for (size_t i = 0; i < index->parts.count; i++) {
        const stored_part *part = &index->parts.items[i];
        for (uint64_t number = 0; number < size_div_up(part->size_bytes, CHUNK_BYTES); number++) {
            if (!array_push(plan, whole_chunk(index, part, number))) {
                return error_no_memory(error);
            }
        }
    }
    finish(plan);
    return CKPTD_OK;
}
