#include "common/store/memory.h"

#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

/* An object's bytes. Each key, open object and writer that has them holds a reference. */
typedef struct blob {
    _Atomic size_t references;
    buffer bytes;
} blob;

typedef struct named_blob {
    LIST_ENTRY(named_blob) siblings;
    blob *contents;
    char key[];
} named_blob;

typedef struct blob_table {
    pthread_mutex_t mutex;
    LIST_HEAD(, named_blob) entries;
} blob_table;

static void drop_reference(blob *contents)
{
    if (atomic_fetch_sub(&contents->references, 1) == 1) {
        buffer_free(&contents->bytes);
        free(contents);
    }
}

/* The caller holds the mutex. */
static named_blob *find_entry(const blob_table *table, const char *key)
{
    named_blob *entry = LIST_FIRST(&table->entries);
    while (entry != NULL && strcmp(entry->key, key) != 0) {
        entry = LIST_NEXT(entry, siblings);
    }
    return entry;
}

static ckptd_code add_if_absent(blob_table *table, const char *key, blob *contents, bool *created,
                                ckptd_error *error)
{
    named_blob *entry = malloc(sizeof *entry + strlen(key) + 1);
    if (entry == NULL) {
        return error_no_memory(error);
    }
    entry->contents = contents;
    memcpy(entry->key, key, strlen(key) + 1);
    pthread_mutex_lock(&table->mutex);
    *created = find_entry(table, key) == NULL;
    if (*created) {
        atomic_fetch_add(&contents->references, 1);
        LIST_INSERT_HEAD(&table->entries, entry, siblings);
    } else {
        free(entry);
    }
    pthread_mutex_unlock(&table->mutex);
    return CKPTD_OK;
}

static ckptd_code memory_open(store_object *opened, ckptd_error *error)
{
    blob_table *table = opened->from.context;
    pthread_mutex_lock(&table->mutex);
    const named_blob *entry = find_entry(table, opened->key);
    if (entry != NULL) {
        atomic_fetch_add(&entry->contents->references, 1);
        opened->state = entry->contents;
        opened->size_bytes = entry->contents->bytes.size;
        opened->preferred_read_bytes = 1;
    }
    pthread_mutex_unlock(&table->mutex);
    if (entry == NULL) {
        return error_errno(error, ENOENT, "opening %s/%s", opened->from.location, opened->key);
    }
    return CKPTD_OK;
}

static ckptd_code memory_read(const store_object *opened, void *data, size_t size_bytes,
                              uint64_t offset, ckptd_error *error)
{
    (void)error;
    const blob *contents = opened->state;
    memcpy(data, contents->bytes.data + offset, size_bytes);
    return CKPTD_OK;
}

static void memory_close(store_object *opened)
{
    drop_reference(opened->state);
}

static ckptd_code memory_list(store from, store_listing *listing, ckptd_error *error)
{
    blob_table *table = from.context;
    ckptd_code code = CKPTD_OK;
    pthread_mutex_lock(&table->mutex);
    for (const named_blob *entry = LIST_FIRST(&table->entries); code == CKPTD_OK && entry != NULL;
         entry = LIST_NEXT(entry, siblings)) {
        code = store_listing_add(listing, entry->key, entry->contents->bytes.size, error);
    }
    pthread_mutex_unlock(&table->mutex);
    return code;
}

static ckptd_code memory_create(store_writer *writer, ckptd_error *error)
{
    blob *contents = calloc(1, sizeof *contents);
    if (contents == NULL) {
        return error_no_memory(error);
    }
    atomic_init(&contents->references, 1);
    writer->state = contents;
    return CKPTD_OK;
}

static ckptd_code memory_append(store_writer *writer, const void *data, size_t size_bytes,
                                ckptd_error *error)
{
    blob *contents = writer->state;
    buffer_append(&contents->bytes, data, size_bytes);
    if (contents->bytes.failed) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code memory_publish(store_writer *writer, bool *created, ckptd_error *error)
{
    return add_if_absent(writer->to.context, writer->key, writer->state, created, error);
}

static void memory_release(store_writer *writer)
{
    drop_reference(writer->state);
}

static ckptd_code memory_share(const store_object *source, store to, const char *key, bool *created,
                               ckptd_error *error)
{
    return add_if_absent(to.context, key, source->state, created, error);
}

static ckptd_code memory_remove(store from, const char *key, ckptd_error *error)
{
    (void)error;
    blob_table *table = from.context;
    pthread_mutex_lock(&table->mutex);
    named_blob *entry = find_entry(table, key);
    if (entry != NULL) {
        LIST_REMOVE(entry, siblings);
        drop_reference(entry->contents);
        free(entry);
    }
    pthread_mutex_unlock(&table->mutex);
    return CKPTD_OK;
}

static const store_backend memory_backend = {
    .open = memory_open,
    .read = memory_read,
    .close = memory_close,
    .list = memory_list,
    .create = memory_create,
    .append = memory_append,
    .publish = memory_publish,
    .release = memory_release,
    .share = memory_share,
    .remove = memory_remove,
};

ckptd_code memory_store_create(const char *location, store *created, ckptd_error *error)
{
    blob_table *table = malloc(sizeof *table);
    if (table == NULL) {
        return error_no_memory(error);
    }
    pthread_mutex_init(&table->mutex, NULL);
    LIST_INIT(&table->entries);
    *created = (store){&memory_backend, table, location, false};
    return CKPTD_OK;
}

void memory_store_free(store old)
{
    assert(old.backend == &memory_backend);
    blob_table *table = old.context;
    for (named_blob *entry = LIST_FIRST(&table->entries), *next = NULL; entry != NULL;
         entry = next) {
        next = LIST_NEXT(entry, siblings);
        drop_reference(entry->contents);
        free(entry);
    }
    pthread_mutex_destroy(&table->mutex);
    free(table);
}
