/* A range of row-major data is a few boxes. In each box, one axis is densest in the source and one
 * in the target. The plane of those two is copied in square tiles, so that a cache line of either
 * side is used up while it is in the cache. */
#include "common/tensor/strided.h"

#include <assert.h>
#include <string.h>

#include "common/util/size.h"

enum { TILE_ELEMENTS = 32 };

bool strided_of(const ckptd_tensor *tensor, strided *layout)
{
    if (tensor->axis_order == NULL || tensor->size_bytes == 0) {
        return false;
    }
    const uint64_t *extents = tensor->part == CKPTD_BOX ? tensor->part_extent : tensor->shape;
    layout->element_bytes = ckptd_dtype_size(tensor->dtype);
    uint64_t strides[CKPTD_MAX_DIMS] = {0};
    uint64_t stride = layout->element_bytes;
    for (uint32_t i = tensor->ndim; i-- > 0;) {
        strides[tensor->axis_order[i]] = stride;
        stride *= extents[tensor->axis_order[i]];
    }
    assert(stride == tensor->size_bytes);

    layout->count = 0;
    for (uint32_t dim = 0; dim < tensor->ndim; dim++) {
        if (extents[dim] == 1) {
            continue;
        }
        stride /= extents[dim];
        strided_axis next = {extents[dim], strides[dim], stride};
        if (layout->count > 0 &&
            layout->axes[layout->count - 1].memory_stride == next.extent * next.memory_stride) {
            next.extent *= layout->axes[--layout->count].extent;
        }
        layout->axes[layout->count++] = next;
    }
    return layout->count > 1;
}

bool strided_equal(const strided *a, const strided *b)
{
    return a->count == b->count && memcmp(a->axes, b->axes, a->count * sizeof *a->axes) == 0;
}

/* Makes *box the largest box that starts at row-major `offset` and has at most size_bytes. Returns
 * where it starts in memory. */
static uint64_t first_box(const strided *layout, uint64_t offset, uint64_t size_bytes, strided *box)
{
    assert(offset % layout->element_bytes == 0 && size_bytes % layout->element_bytes == 0);
    uint64_t start = 0;
    for (uint32_t i = 0;; i++) {
        assert(i < layout->count);
        const strided_axis *axis = &layout->axes[i];
        const uint64_t index = offset / axis->row_stride;
        assert(index < axis->extent);
        start += index * axis->memory_stride;
        offset %= axis->row_stride;
        if (offset == 0 && axis->row_stride <= size_bytes) {
            box->element_bytes = layout->element_bytes;
            box->count = layout->count - i;
            memcpy(box->axes, axis, box->count * sizeof *axis);
            box->axes[0].extent = size_min(axis->extent - index, size_bytes / axis->row_stride);
            return start;
        }
    }
}

static uint64_t box_bytes(const strided *box)
{
    return box->axes[0].extent * box->axes[0].row_stride;
}

/* An axis of one copy. */
typedef struct copy_axis {
    uint64_t extent;
    uint64_t source_stride;
    uint64_t target_stride;
} copy_axis;

static inline __attribute__((always_inline)) void
copy_tiles(char *target, const char *source, copy_axis outer, copy_axis inner, size_t size_bytes)
{
    for (uint64_t top = 0; top < outer.extent; top += TILE_ELEMENTS) {
        const uint64_t bottom = size_min(top + TILE_ELEMENTS, outer.extent);
        for (uint64_t left = 0; left < inner.extent; left += TILE_ELEMENTS) {
            const uint64_t width = size_min(TILE_ELEMENTS, inner.extent - left);
            for (uint64_t row = top; row < bottom; row++) {
                char *to = target + row * outer.target_stride + left * inner.target_stride;
                const char *from = source + row * outer.source_stride + left * inner.source_stride;
#pragma GCC unroll 4
                for (uint64_t i = 0; i < width; i++) {
                    memcpy(to + i * inner.target_stride, from + i * inner.source_stride,
                           size_bytes);
                }
            }
        }
    }
}

/* With a constant size, the compiler makes each memcpy one move. */
static void copy_plane(char *target, const char *source, copy_axis outer, copy_axis inner,
                       size_t size_bytes)
{
    switch (size_bytes) {
    case 1:
        copy_tiles(target, source, outer, inner, 1);
        break;
    case 2:
        copy_tiles(target, source, outer, inner, 2);
        break;
    case 4:
        copy_tiles(target, source, outer, inner, 4);
        break;
    case 8:
        copy_tiles(target, source, outer, inner, 8);
        break;
    default:
        copy_tiles(target, source, outer, inner, size_bytes);
    }
}

/* Removes the axis with the least stride on one side from the list, and returns it. */
static copy_axis take_densest(copy_axis *axes, uint32_t *count, bool in_target)
{
    if (*count == 0) {
        return (copy_axis){.extent = 1};
    }
    uint32_t best = 0;
    for (uint32_t i = 1; i < *count; i++) {
        if (in_target ? axes[i].target_stride < axes[best].target_stride
                      : axes[i].source_stride < axes[best].source_stride) {
            best = i;
        }
    }
    const copy_axis taken = axes[best];
    --*count;
    memmove(&axes[best], &axes[best + 1], (*count - best) * sizeof *axes);
    return taken;
}

static void copy_planes(char *target, const char *source, const copy_axis *axes, uint32_t count,
                        const copy_axis plane[2], size_t size_bytes)
{
    uint64_t indexes[CKPTD_MAX_DIMS];
    memset(indexes, 0, count * sizeof *indexes);
    for (;;) {
        copy_plane(target, source, plane[0], plane[1], size_bytes);
        uint32_t i = count;
        for (; i > 0 && ++indexes[i - 1] == axes[i - 1].extent; i--) {
            indexes[i - 1] = 0;
            target -= (axes[i - 1].extent - 1) * axes[i - 1].target_stride;
            source -= (axes[i - 1].extent - 1) * axes[i - 1].source_stride;
        }
        if (i == 0) {
            return;
        }
        target += axes[i - 1].target_stride;
        source += axes[i - 1].source_stride;
    }
}

static void copy_box(const strided *box, bool to_rows, char *target, const char *source)
{
    copy_axis axes[CKPTD_MAX_DIMS];
    uint32_t count = 0;
    size_t size_bytes = box->element_bytes; /* of what lies in one piece on both sides */
    for (uint32_t i = 0; i < box->count; i++) {
        const strided_axis *axis = &box->axes[i];
        if (axis->memory_stride == size_bytes && axis->row_stride == size_bytes) {
            size_bytes *= axis->extent;
        } else if (axis->extent > 1 && to_rows) {
            axes[count++] = (copy_axis){axis->extent, axis->memory_stride, axis->row_stride};
        } else if (axis->extent > 1) {
            axes[count++] = (copy_axis){axis->extent, axis->row_stride, axis->memory_stride};
        }
    }
    const copy_axis written = take_densest(axes, &count, true);
    const copy_axis read = take_densest(axes, &count, false);
    /* The innermost loop writes in sequence, unless that would make it very short. */
    const bool is_short = written.extent < TILE_ELEMENTS / 2 && written.extent < read.extent;
    const copy_axis plane[] = {is_short ? written : read, is_short ? read : written};
    copy_planes(target, source, axes, count, plane, size_bytes);
}

void strided_gather(const strided *layout, const void *data, uint64_t offset, uint64_t size_bytes,
                    void *rows)
{
    strided box;
    for (uint64_t done = 0; done < size_bytes; done += box_bytes(&box)) {
        const uint64_t start = first_box(layout, offset + done, size_bytes - done, &box);
        copy_box(&box, true, (char *)rows + done, (const char *)data + start);
    }
}

void strided_scatter(const strided *layout, void *data, uint64_t offset, uint64_t size_bytes,
                     const void *rows)
{
    strided box;
    for (uint64_t done = 0; done < size_bytes; done += box_bytes(&box)) {
        const uint64_t start = first_box(layout, offset + done, size_bytes - done, &box);
        copy_box(&box, false, (char *)data + start, (const char *)rows + done);
    }
}

/* Reads all the memory from the box's first element to its last. If that is more than the buffer
 * holds, the box is cut across the axis that is outermost in memory. */
// NOLINTNEXTLINE(misc-no-recursion): at most twice for each axis
static ckptd_code gather_box_from(strided *box, const strided_source *source, uint64_t start,
                                  char *rows, ckptd_error *error)
{
    uint64_t span_bytes = box->element_bytes;
    strided_axis *outermost = NULL;
    for (strided_axis *axis = box->axes; axis < box->axes + box->count; axis++) {
        span_bytes += (axis->extent - 1) * axis->memory_stride;
        if (axis->extent > 1 &&
            (outermost == NULL || axis->memory_stride > outermost->memory_stride)) {
            outermost = axis;
        }
    }
    if (span_bytes <= source->buffer_bytes) {
        TRY(source->read(source->context, start, span_bytes, error));
        copy_box(box, true, rows, source->buffer);
        return CKPTD_OK;
    }
    assert(outermost != NULL);
    const strided_axis whole = *outermost;
    const uint64_t step = size_max(source->buffer_bytes / whole.memory_stride, 1);
    for (uint64_t index = 0; index < whole.extent; index += step) {
        outermost->extent = size_min(step, whole.extent - index);
        TRY(gather_box_from(box, source, start + index * whole.memory_stride,
                            rows + index * whole.row_stride, error));
    }
    *outermost = whole;
    return CKPTD_OK;
}

ckptd_code strided_gather_from(const strided *layout, const strided_source *source, uint64_t offset,
                               uint64_t size_bytes, void *rows, ckptd_error *error)
{
    strided box;
    for (uint64_t done = 0; done < size_bytes; done += box_bytes(&box)) {
        const uint64_t start = first_box(layout, offset + done, size_bytes - done, &box);
        TRY(gather_box_from(&box, source, start, (char *)rows + done, error));
    }
    return CKPTD_OK;
}
