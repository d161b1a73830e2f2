#include "client/lib/staging/copy_list.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/codec/copy.h"
#include "common/util/size.h"
#include "common/util/thread.h"

/* Threads take the slot in pieces of this size, and one is worth starting for every two. */
#define PIECE_BYTES (2 * MIB)

bool copy_list_add(copy_list *list, const placed_copy *added)
{
    list->size_bytes += added->copy.size_bytes;
    return array_push(&list->all, *added);
}

static bool move_if(copy_list *list, bool (*is_moved)(const placed_copy *), copy_list *moved)
{
    size_t kept = 0;
    for (size_t i = 0; i < list->all.count; i++) {
        const placed_copy *each = &list->all.items[i];
        if (!is_moved(each)) {
            list->all.items[kept++] = *each;
        } else if (!copy_list_add(moved, each)) {
            return false;
        }
    }
    list->all.count = kept;
    list->size_bytes -= moved->size_bytes;
    return true;
}

static bool is_deferred(const placed_copy *copy)
{
    return copy->deferred;
}

bool copy_list_move_deferred(copy_list *list, copy_list *deferred)
{
    return move_if(list, is_deferred, deferred);
}

static bool is_reordered(const placed_copy *copy)
{
    return copy->reordered != NULL;
}

bool copy_list_move_reordered(copy_list *list, copy_list *reordered)
{
    return move_if(list, is_reordered, reordered);
}

/* The index of the first copy that ends after `offset`. */
static size_t find_start(const copy_list *list, uint64_t offset)
{
    size_t low = 0;
    for (size_t high = list->all.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        const placed_copy *each = &list->all.items[middle];
        if (each->offset + each->copy.size_bytes > offset) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

static bool begins_in(const copy_list *list, size_t index, const copy_range *range)
{
    return index < list->all.count && list->all.items[index].offset < range->to;
}

void copy_list_find(const copy_list *list, const copy_range *range, size_t *first, size_t *end)
{
    *first = *end = find_start(list, range->from);
    while (begins_in(list, *end, range)) {
        ++*end;
    }
}

/* The part of a copy that lies in the range. */
static cuda_copy clip(const placed_copy *whole, const copy_range *range)
{
    const uint64_t from = size_max(range->from, whole->offset);
    cuda_copy part = whole->copy;
    part.source = (const char *)part.source + (from - whole->offset);
    part.target = range->target + (from - range->from);
    part.size_bytes = size_min(range->to, whole->offset + part.size_bytes) - from;
    return part;
}

bool copy_list_select(const copy_list *list, const copy_range *range, copy_parts *parts)
{
    for (size_t i = find_start(list, range->from); begins_in(list, i, range); i++) {
        const cuda_copy part = clip(&list->all.items[i], range);
        if (!array_push(parts, part)) {
            return false;
        }
    }
    return true;
}

copy_range copy_list_next_piece(const copy_list *list, const copy_range *range,
                                uint64_t piece_bytes)
{
    const size_t index = find_start(list, range->from);
    const uint64_t from = begins_in(list, index, range)
                              ? size_max(range->from, list->all.items[index].offset)
                              : range->to;
    return (copy_range){from, size_min(from + piece_bytes, range->to),
                        range->target + (from - range->from)};
}

typedef struct copy_work {
    const copy_list *list;
    const copy_range *range;
    _Atomic uint64_t next_offset;
} copy_work;

static void copy_pieces(void *argument, unsigned member)
{
    (void)member;
    copy_work *work = argument;
    const copy_list *list = work->list;
    const copy_range *range = work->range;
    for (uint64_t from = 0;
         (from = atomic_fetch_add(&work->next_offset, PIECE_BYTES)) < range->to;) {
        const copy_range piece = {from, size_min(from + PIECE_BYTES, range->to),
                                  range->target + (from - range->from)};
        for (size_t i = find_start(list, from); begins_in(list, i, &piece); i++) {
            const cuda_copy part = clip(&list->all.items[i], &piece);
            copy_streaming(part.target, part.source, part.size_bytes);
        }
    }
}

unsigned copy_list_team_size(uint64_t size_bytes, unsigned threads)
{
    return (unsigned)size_min(threads, size_bytes / (2 * PIECE_BYTES));
}

void copy_list_run(const copy_list *list, const copy_range *range, unsigned threads)
{
    copy_work work = {list, range, range->from};
    const uint64_t size_bytes = size_min(list->size_bytes, range->to - range->from);
    if (size_bytes > 0) {
        thread_team(copy_list_team_size(size_bytes, threads), copy_pieces, &work);
    }
}

void copy_list_free(copy_list *list)
{
    free(list->all.items);
    *list = (copy_list){0};
}
