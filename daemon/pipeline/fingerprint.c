#include "daemon/pipeline/fingerprint.h"

#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"

enum { STRIPS = 8, STRIP_BYTES = 64 };

/* The lowest bit of a fingerprint: the chunk changed where no strip lay, as a sparse embedding
 * does. */
#define MISLEADS UINT64_C(1)

static uint64_t fingerprint_of(const table *layout, const chunk_desc *which, const char *slot)
{
    const char *name = layout->tensors[which->tensor].name;
    struct {
        hash128 name;
        uint64_t offset;
        uint64_t raw_bytes;
        char strips[STRIPS * STRIP_BYTES];
    } seen = {hash_bytes(name, strlen(name)), which->number * CHUNK_BYTES, which->raw_bytes, {0}};
    const size_t element_bytes = ckptd_dtype_size(layout->tensors[which->tensor].dtype);
    const size_t strip_bytes = size_min(which->raw_bytes, STRIP_BYTES);
    const size_t last_element = (which->raw_bytes - strip_bytes) / element_bytes;
    for (size_t i = 0; i < STRIPS; i++) {
        char scratch[STRIP_BYTES];
        const size_t at = size_div_up(i * last_element, STRIPS - 1) * element_bytes;
        memcpy(seen.strips + i * STRIP_BYTES,
               chunk_list_bytes(layout, which, slot, at, strip_bytes, scratch), strip_bytes);
    }
    return hash_bytes(&seen, sizeof seen).low & ~MISLEADS;
}

static int compare_fingerprints(const void *left, const void *right)
{
    return COMPARE(*(const uint64_t *)left & ~MISLEADS, *(const uint64_t *)right & ~MISLEADS);
}

ckptd_code fingerprint_take(const fingerprint_set *last, chunk_list *list, const char *slot,
                            fingerprint_set *taken, ckptd_error *error)
{
    *taken = (fingerprint_set){calloc(list->all.count + 1, sizeof *taken->items), list->all.count};
    if (taken->items == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < list->all.count; i++) {
        chunk_desc *each = &list->all.items[i];
        taken->items[i] = fingerprint_of(list->layout, each, slot);
        if (last->items == NULL) {
            continue;
        }
        const uint64_t *found = bsearch(&taken->items[i], last->items, last->count,
                                        sizeof *last->items, compare_fingerprints);
        each->looks_same = found != NULL;
        if (found != NULL && (*found & MISLEADS) == 0) {
            chunk_list_regroup(list, each, GROUP_STABLE);
        }
    }
    return CKPTD_OK;
}

void fingerprint_settle(fingerprint_set *last, const chunk_list *list, fingerprint_set *taken)
{
    for (size_t i = 0; i < taken->count; i++) {
        const chunk_desc *each = &list->all.items[i];
        if (each->looks_same && each->has_changed) {
            taken->items[i] |= MISLEADS;
        }
    }
    if (taken->count > 1) {
        qsort(taken->items, taken->count, sizeof *taken->items, compare_fingerprints);
    }
    fingerprint_free(last);
    *last = *taken;
    *taken = (fingerprint_set){0};
}

void fingerprint_free(fingerprint_set *set)
{
    free(set->items);
    *set = (fingerprint_set){0};
}
