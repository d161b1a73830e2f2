#include "common/tensor/name_map.h"

#include <stdlib.h>
#include <string.h>

#include "common/codec/hash.h"

static const char *name_at(const name_map *map, size_t position)
{
    return *(const char *const *)(const void *)(map->first_name + position * map->stride);
}

/* The cell that holds `name`, or the empty one where it belongs. */
static uint32_t *find_cell(const name_map *map, const char *name)
{
    for (size_t at = hash_bytes(name, strlen(name)).low;; at++) {
        uint32_t *cell = &map->cells[at & map->mask];
        if (*cell == 0 || strcmp(name_at(map, *cell - 1), name) == 0) {
            return cell;
        }
    }
}

ckptd_code name_map_build_repeating(name_map *map, const char *const *first_name, size_t stride,
                                    size_t count, ckptd_error *error)
{
    size_t size = 4;
    while (size < 2 * count) {
        size *= 2;
    }
    *map = (name_map){.first_name = (const char *)first_name,
                      .stride = stride,
                      .cells = calloc(size, sizeof(uint32_t)),
                      .mask = size - 1};
    if (map->cells == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = count; i-- > 0;) {
        uint32_t *cell = find_cell(map, name_at(map, i));
        if (*cell != 0) {
            if (map->next == NULL && (map->next = calloc(count, sizeof *map->next)) == NULL) {
                name_map_free(map);
                return error_no_memory(error);
            }
            map->next[i] = *cell;
            map->repeats++;
        }
        *cell = (uint32_t)i + 1;
    }
    return CKPTD_OK;
}

ckptd_code name_map_build(name_map *map, const char *const *first_name, size_t stride, size_t count,
                          ckptd_code bad_code, ckptd_error *error)
{
    TRY(name_map_build_repeating(map, first_name, stride, count, error));
    for (size_t i = 0; map->repeats > 0 && i < count; i++) {
        if (name_map_next(map, i) != NAME_MAP_ABSENT) {
            name_map_free(map);
            return error_set(error, bad_code, "duplicate name: two tensors are called '%s'",
                             name_at(map, i));
        }
    }
    return CKPTD_OK;
}

size_t name_map_next(const name_map *map, size_t position)
{
    return map->next == NULL || map->next[position] == 0 ? NAME_MAP_ABSENT
                                                         : map->next[position] - 1;
}

size_t name_map_find(const name_map *map, const char *name)
{
    const uint32_t cell = *find_cell(map, name);
    return cell == 0 ? NAME_MAP_ABSENT : cell - 1;
}

void name_map_free(name_map *map)
{
    free(map->cells);
    free(map->next);
    map->cells = map->next = NULL;
}
