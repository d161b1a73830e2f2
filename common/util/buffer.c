#include "common/util/buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/size.h"

static bool make_room(buffer *out, size_t more)
{
    if (!out->failed && out->size + more >= out->capacity) {
        const size_t capacity = size_max(2 * out->capacity, out->size + more + 256);
        char *data = realloc(out->data, capacity);
        if (data == NULL) {
            out->failed = true;
        } else {
            out->data = data;
            out->capacity = capacity;
        }
    }
    return !out->failed;
}

void buffer_append(buffer *out, const void *data, size_t size)
{
    if (make_room(out, size)) {
        memcpy(out->data + out->size, size > 0 ? data : "", size);
        out->size += size;
        out->data[out->size] = '\0';
    }
}

void buffer_append_text(buffer *out, const char *text)
{
    buffer_append(out, text, strlen(text));
}

void buffer_append_repeated(buffer *out, char byte, size_t count)
{
    if (make_room(out, count)) {
        memset(out->data + out->size, byte, count);
        out->size += count;
        out->data[out->size] = '\0';
    }
}

void buffer_printf(buffer *out, const char *format, ...)
{
    for (size_t needed = 128; make_room(out, needed);) {
        va_list arguments;
        va_start(arguments, format);
        const size_t room = out->capacity - out->size;
        needed = (size_t)vsnprintf(out->data + out->size, room, format, arguments);
        va_end(arguments);
        if (needed < room) {
            out->size += needed;
            return;
        }
        out->data[out->size] = '\0';
    }
}

void buffer_consume(buffer *out, size_t size)
{
    assert(size <= out->size);
    if (size > 0) {
        out->size -= size;
        memmove(out->data, out->data + size, out->size + 1);
    }
}

void buffer_free(buffer *out)
{
    free(out->data);
    *out = (buffer){0};
}

bool array_make_room(void *items_pointer, size_t count, size_t *capacity, size_t item_size)
{
    assert(count <= *capacity);
    if (count < *capacity) {
        return true;
    }
    void *items = NULL;
    memcpy(&items, items_pointer, sizeof items);
    const size_t larger = count + count / 2 + 16;
    items = realloc(items, larger * item_size);
    if (items == NULL) {
        return false;
    }
    memcpy(items_pointer, &items, sizeof items);
    *capacity = larger;
    return true;
}

struct arena_block {
    struct arena_block *older;
    size_t used;
    size_t capacity;
    uint64_t data[];
};

void *arena_alloc(arena *memory, size_t size)
{
    size = size_round_up(size, sizeof(uint64_t));
    struct arena_block *block = memory->newest;
    if (block == NULL || size > block->capacity - block->used) {
        const size_t usual = block == NULL ? KIB : size_min(2 * block->capacity, MIB);
        const size_t capacity = size_max(size, usual);
        block = malloc(sizeof *block + capacity);
        if (block == NULL) {
            return NULL;
        }
        *block = (struct arena_block){memory->newest, 0, capacity};
        memory->newest = block;
    }
    block->used += size;
    return (char *)block->data + block->used - size;
}

char *arena_strdup(arena *memory, const char *text)
{
    const size_t size = strlen(text) + 1;
    char *copy = arena_alloc(memory, size);
    return copy == NULL ? NULL : memcpy(copy, text, size);
}

void arena_free(arena *memory)
{
    while (memory->newest != NULL) {
        struct arena_block *block = memory->newest;
        memory->newest = block->older;
        free(block);
    }
}
