#include "proto/format/namemap.h"

#include <stdlib.h>
#include <string.h>

#include "proto/codec/hash.h"

static const char *name_at(const namemap *map, size_t position)
{
    return *(const char *const *)(const void *)(map->first_name + position * map->stride);
}

/* The cell that holds `name`, or the empty one where it belongs. */
static uint32_t *find_cell(const namemap *map, const char *name)
{
    for (size_t at = hash_bytes(name, strlen(name)).low;; at++) {
        uint32_t *cell = &map->cells[at & map->mask];
        if (*cell == 0 || strcmp(name_at(map, *cell - 1), name) == 0) {
            return cell;
        }
    }
}

ckptd_code namemap_build(namemap *map, const char *const *first_name, size_t stride, size_t count,
                         ckptd_code bad_code, ckptd_error *error)
{
    size_t size = 4;
    while (size < 2 * count) {
        size *= 2;
    }
    *map = (namemap){(const char *)first_name, stride, calloc(size, sizeof(uint32_t)), size - 1};
    if (map->cells == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        const char *name = name_at(map, i);
        uint32_t *cell = find_cell(map, name);
        if (*cell != 0) {
            namemap_free(map);
            return error_set(error, bad_code, "duplicate name: two tensors are called '%s'", name);
        }
        *cell = (uint32_t)i + 1;
    }
    return CKPTD_OK;
}

size_t namemap_find(const namemap *map, const char *name)
{
    const uint32_t cell = *find_cell(map, name);
    return cell == 0 ? NAMEMAP_ABSENT : cell - 1;
}

void namemap_free(namemap *map)
{
    free(map->cells);
    map->cells = NULL;
}
