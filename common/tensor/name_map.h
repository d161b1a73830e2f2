/* Finds an element of an array by its name. */
#ifndef CKPTD_TENSOR_NAME_MAP_H
#define CKPTD_TENSOR_NAME_MAP_H

#include "common/util/error.h"

#define NAME_MAP_ABSENT SIZE_MAX

/* It borrows the array, which must not move. */
typedef struct name_map {
    const char *first_name;
    size_t stride;
    uint32_t *cells; /* an element's position plus one, or 0 */
    size_t mask;
    uint32_t *next; /* likewise, by element: the next of the same name; NULL if none repeats */
    size_t repeats;
} name_map;

/* `first_name` is the name field of element 0, and `stride` the size of an element. A name that
 * occurs twice fails with `bad_code`. On failure there is nothing to free. */
ckptd_code name_map_build(name_map *map, const char *const *first_name, size_t stride, size_t count,
                          ckptd_code bad_code, ckptd_error *error);
/* The same, where a name may occur more than once. */
ckptd_code name_map_build_repeating(name_map *map, const char *const *first_name, size_t stride,
                                    size_t count, ckptd_error *error);

/* The position of the first element of that name, and that of the next with an element's name. */
size_t name_map_find(const name_map *map, const char *name);
size_t name_map_next(const name_map *map, size_t position);

void name_map_free(name_map *map);

#endif
