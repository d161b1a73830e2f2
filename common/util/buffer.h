/* Memory that grows: byte buffers, arrays, and arenas. Zeroed structs are empty and valid. */
#ifndef CKPTD_UTIL_BUFFER_H
#define CKPTD_UTIL_BUFFER_H

#include <stdbool.h>
#include <stddef.h>

#include "common/util/error.h"

/* Once memory has run out, `failed` stays set and appends do nothing: check it at the end. */
typedef struct buffer {
    char *data; /* followed by a NUL; NULL until the first append */
    size_t size;
    size_t capacity;
    bool failed;
} buffer;

void buffer_append(buffer *out, const void *data, size_t size);
void buffer_append_text(buffer *out, const char *text);
void buffer_append_repeated(buffer *out, char byte, size_t count);
void buffer_printf(buffer *out, const char *format, ...) PRINTF_LIKE(2);
/* Drops the first `size` bytes. */
void buffer_consume(buffer *out, size_t size);
void buffer_free(buffer *out);

#define ARRAY(type)      \
    struct {             \
        type *items;     \
        size_t count;    \
        size_t capacity; \
    }

bool array_make_room(void *items_pointer, size_t count, size_t *capacity, size_t item_size);

/* The items may well be pointers. NOLINTNEXTLINE(bugprone-sizeof-expression) */
#define array_item_size(array) (sizeof *(array)->items)

/* Appends a value; false if memory ran out. Free an array with free(array.items). */
#define array_push(array, value)                                                                  \
    (array_make_room(&(array)->items, (array)->count, &(array)->capacity, array_item_size(array)) \
         ? ((array)->items[(array)->count++] = (value), true)                                     \
         : false)

/* Many small allocations that are freed together. They return NULL when memory runs out. */
typedef struct arena {
    struct arena_block *newest;
} arena;

void *arena_alloc(arena *memory, size_t size);
char *arena_strdup(arena *memory, const char *text);
void arena_free(arena *memory);

#endif
