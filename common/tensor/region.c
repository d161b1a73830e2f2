#include "common/tensor/region.h"

#include "common/util/size.h"

region region_of(const ckptd_tensor *tensor)
{
    if (tensor->part == CKPTD_RANGE) {
        return (region){.run_elements = tensor->part_extent[0],
                        .run_count = tensor->part_extent[0] > 0,
                        .first_element = tensor->part_offset[0]};
    }
    const bool is_box = tensor->part == CKPTD_BOX;
    const uint64_t *extent = is_box ? tensor->part_extent : tensor->shape;
    region made = {.run_elements = 1, .run_count = 1, .shape = tensor->shape, .extent = extent};
    uint64_t stride = 1;
    bool in_run = true; /* all later dimensions are held whole */
    for (uint32_t dim = tensor->ndim; dim-- > 0;) {
        made.first_element += is_box ? tensor->part_offset[dim] * stride : 0;
        stride *= tensor->shape[dim];
        if (in_run) {
            made.run_elements *= extent[dim];
            made.outer_dims = dim;
            made.inner_elements = stride;
            in_run = extent[dim] == tensor->shape[dim];
        } else {
            made.run_count *= extent[dim];
        }
    }
    made.run_count = made.run_elements == 0 ? 0 : made.run_count;
    return made;
}

static uint64_t run_start(const region *part, uint64_t run)
{
    uint64_t start = part->first_element;
    uint64_t stride = part->inner_elements;
    for (uint32_t dim = part->outer_dims; dim-- > 0 && run > 0;) {
        start += run % part->extent[dim] * stride;
        run /= part->extent[dim];
        stride *= part->shape[dim];
    }
    return start;
}

/* The position in the part's data of its first element at or after `element` of the whole. */
static uint64_t position_from(const region *part, uint64_t element)
{
    uint64_t low = 0;
    for (uint64_t high = part->run_count; low < high;) {
        const uint64_t middle = low + (high - low) / 2;
        if (run_start(part, middle) + part->run_elements <= element) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    const uint64_t start = low < part->run_count ? run_start(part, low) : element;
    return low * part->run_elements + (element > start ? element - start : 0);
}

static uint64_t element_at(const region *part, uint64_t position)
{
    return run_start(part, position / part->run_elements) + position % part->run_elements;
}

static uint64_t left_in_run(const region *part, uint64_t position)
{
    return part->run_elements - position % part->run_elements;
}

bool overlap_seek(overlap *walk)
{
    const uint64_t wanted_end = walk->wanted->run_count * walk->wanted->run_elements;
    while (walk->next < walk->end) {
        const uint64_t element = element_at(walk->stored, walk->next);
        const uint64_t at = position_from(walk->wanted, element);
        if (at == wanted_end) {
            return false;
        }
        if (element_at(walk->wanted, at) == element) {
            return true;
        }
        walk->next = position_from(walk->stored, element_at(walk->wanted, at));
    }
    return false;
}

bool overlap_next(overlap *walk, overlap_run *run)
{
    const region *stored = walk->stored;
    const region *wanted = walk->wanted;
    if (!overlap_seek(walk)) {
        return false;
    }
    const uint64_t wanted_end = wanted->run_count * wanted->run_elements;
    uint64_t at = position_from(wanted, element_at(stored, walk->next));
    *run = (overlap_run){walk->next, at, 0};
    do {
        const uint64_t count =
            size_min(size_min(left_in_run(stored, walk->next), left_in_run(wanted, at)),
                     walk->end - walk->next);
        run->count += count;
        walk->next += count;
        at += count;
    } while (walk->next < walk->end && at < wanted_end &&
             element_at(stored, walk->next) == element_at(wanted, at));
    return true;
}
