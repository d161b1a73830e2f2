#include "common/store/store.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/size.h"

#define COPY_BYTES (4 * MIB)

static ckptd_code check_key(store where, const char *key, ckptd_error *error)
{
    if (key[0] == '\0' || key[0] == '.' || strchr(key, '/') != NULL || strlen(key) > NAME_MAX) {
        return error_set(error, CKPTD_ERR_INVALID, "%s cannot hold a file called '%.300s'",
                         where.location, key);
    }
    return CKPTD_OK;
}

bool store_key_is_path(const char *key)
{
    if (strlen(key) > NAME_MAX) {
        return false;
    }
    for (const char *level = key;; level++) {
        const size_t length = strcspn(level, "/");
        if (length <= 2 && strspn(level, ".") == length) {
            return false;
        }
        level += length;
        if (*level == '\0') {
            return true;
        }
    }
}

ckptd_code store_open(store from, const char *key, store_object *opened, ckptd_error *error)
{
    *opened = (store_object){.from = from};
    if (!store_key_is_path(key)) {
        return check_key(from, key, error);
    }
    memcpy(opened->key, key, strlen(key) + 1);
    const ckptd_code code = from.backend->open(opened, error);
    assert((code == CKPTD_OK) == (opened->state != NULL));
    return code;
}

ckptd_code store_read(const store_object *opened, void *data, size_t size_bytes, uint64_t offset,
                      ckptd_error *error)
{
    assert(opened->state != NULL);
    if (!size_fits(offset, size_bytes, opened->size_bytes)) {
        return error_set(error, CKPTD_ERR_DAMAGED, "%s is cut short",
                         store_path_of(opened->from, opened->key).text);
    }
    if (size_bytes == 0) {
        return CKPTD_OK;
    }
    return opened->from.backend->read(opened, data, size_bytes, offset, error);
}

void store_bypass_cache(const store_object *opened)
{
    assert(opened->state != NULL);
    if (opened->from.backend->bypass_cache != NULL) {
        opened->from.backend->bypass_cache(opened);
    }
}

void store_close(store_object *opened)
{
    if (opened->state != NULL) {
        opened->from.backend->close(opened);
        opened->state = NULL;
    }
}

ckptd_code store_listing_add(store_listing *listing, const char *key, uint64_t size_bytes,
                             ckptd_error *error)
{
    const store_item item = {arena_strdup(&listing->keys, key), size_bytes};
    if (item.key == NULL || !array_push(listing, item)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static int compare_keys(const void *left, const void *right)
{
    return strcmp(((const store_item *)left)->key, ((const store_item *)right)->key);
}

ckptd_code store_list(store from, store_listing *listing, ckptd_error *error)
{
    *listing = (store_listing){0};
    if (from.backend->list(from, listing, error) != CKPTD_OK) {
        store_listing_free(listing);
        return error_code(error);
    }
    if (listing->count > 1) {
        qsort(listing->items, listing->count, sizeof *listing->items, compare_keys);
    }
    return CKPTD_OK;
}

void store_listing_free(store_listing *listing)
{
    free(listing->items);
    arena_free(&listing->keys);
    *listing = (store_listing){0};
}

ckptd_code store_create(store to, const char *key, store_writer *writer, ckptd_error *error)
{
    *writer = (store_writer){.to = to};
    TRY(check_key(to, key, error));
    memcpy(writer->key, key, strlen(key) + 1);
    const ckptd_code code = to.backend->create(writer, error);
    assert((code == CKPTD_OK) == (writer->state != NULL));
    return code;
}

ckptd_code store_append(store_writer *writer, const void *data, size_t size_bytes,
                        ckptd_error *error)
{
    assert(writer->state != NULL);
    if (size_bytes == 0) {
        return CKPTD_OK;
    }
    TRY(writer->to.backend->append(writer, data, size_bytes, error));
    writer->size_bytes += size_bytes;
    return CKPTD_OK;
}

ckptd_code store_finish(store_writer *writer, bool *created, ckptd_error *error)
{
    assert(writer->state != NULL);
    *created = false;
    const ckptd_code code = writer->to.backend->publish(writer, created, error);
    store_abort(writer);
    return code;
}

void store_abort(store_writer *writer)
{
    if (writer->state != NULL) {
        writer->to.backend->release(writer);
        writer->state = NULL;
    }
}

ckptd_code store_put_if_absent(store to, const char *key, const void *data, size_t size_bytes,
                               bool *created, ckptd_error *error)
{
    *created = false;
    store_writer writer;
    TRY(store_create(to, key, &writer, error));
    if (store_append(&writer, data, size_bytes, error) != CKPTD_OK) {
        store_abort(&writer);
        return error_code(error);
    }
    return store_finish(&writer, created, error);
}

static ckptd_code copy_object(const store_object *source, store to, const char *key, bool *created,
                              ckptd_error *error)
{
    char *bytes = malloc(size_min(source->size_bytes + 1, COPY_BYTES));
    if (bytes == NULL) {
        return error_no_memory(error);
    }
    store_writer writer;
    ckptd_code code = store_create(to, key, &writer, error);
    if (code != CKPTD_OK) {
        goto done;
    }
    for (uint64_t at = 0; at < source->size_bytes; at += COPY_BYTES) {
        const size_t size_bytes = size_min(source->size_bytes - at, COPY_BYTES);
        if (store_read(source, bytes, size_bytes, at, error) != CKPTD_OK ||
            store_append(&writer, bytes, size_bytes, error) != CKPTD_OK) {
            code = error_code(error);
            goto done;
        }
    }
    code = store_finish(&writer, created, error);
done:
    store_abort(&writer);
    free(bytes);
    return code;
}

ckptd_code store_clone(store from, const char *key, store to, const char *new_key, bool *created,
                       ckptd_error *error)
{
    *created = false;
    TRY(check_key(to, new_key, error));
    store_object source;
    TRY(store_open(from, key, &source, error));
    ckptd_code code = CKPTD_ERR_UNSUPPORTED;
    if (from.backend == to.backend) {
        code = to.backend->share(&source, to, new_key, created, error);
    }
    if (code == CKPTD_ERR_UNSUPPORTED) {
        code = copy_object(&source, to, new_key, created, error);
    }
    store_close(&source);
    return code;
}

ckptd_code store_remove(store from, const char *key, ckptd_error *error)
{
    TRY(check_key(from, key, error));
    return from.backend->remove(from, key, error);
}

store_path store_path_of(store where, const char *key)
{
    store_path path;
    snprintf(path.text, sizeof path.text, "%s%s%s", where.location, where.is_one_file ? "" : "/",
             where.is_one_file ? "" : key);
    return path;
}
