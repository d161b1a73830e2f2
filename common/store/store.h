/* A store holds the files of one checkpoint as immutable objects, each under a key. An object
 * appears whole or not at all, is never changed or renamed, and never replaces another. That is all
 * that an object store can promise, so code written against this works on any back end.
 *
 * A key is one plain level of a path: 1 to NAME_MAX bytes, with no "/" and no "." in front. Any
 * other is CKPTD_ERR_INVALID, so no key can lead out of its store. Only store_open also takes a
 * path, since a captured checkpoint holds whatever files a framework wrote.
 *
 * Any number of threads may use a store at once. An object or a writer serves one at a time.
 * The commit of a run needs renames and locks, and uses common/fs instead. */
#ifndef CKPTD_STORE_STORE_H
#define CKPTD_STORE_STORE_H

#include <limits.h>

#include "common/util/buffer.h"

/* A handle that is passed by value. It borrows all that it points to from whoever made it. */
typedef struct store {
    const struct store_backend *backend;
    void *context;
    const char *location; /* for messages */
    bool is_one_file;     /* its objects are parts of the file at `location` */
} store;

typedef struct store_path {
    char text[PATH_MAX + NAME_MAX + 1];
} store_path;

/* What messages call an object: "<location>/<key>", or the one file. */
store_path store_path_of(store where, const char *key);

/* ---- Reading ---- */

/* Zeroed, it is closed. Closing leaves `from` and `key`, for messages. */
typedef struct store_object {
    store from;
    void *state; /* the back end's; NULL when closed */
    uint64_t size_bytes;
    size_t preferred_read_bytes; /* large where each read is a round trip */
    char key[NAME_MAX + 1];
} store_object;

/* Whether it has at most NAME_MAX bytes, and no level that is empty, "." or "..". */
bool store_key_is_path(const char *key);

/* CKPTD_ERR_NOT_FOUND if there is no such object. On failure it is closed. */
ckptd_code store_open(store from, const char *key, store_object *opened, ckptd_error *error);

/* Reads exactly size_bytes. A range that goes past the end is CKPTD_ERR_DAMAGED. */
ckptd_code store_read(const store_object *opened, void *data, size_t size_bytes, uint64_t offset,
                      ckptd_error *error);

#define STORE_UNCACHED_ALIGNMENT 65536

/* Has the reads that follow show what the medium holds, and not a cache, as far as the back end
 * can. Each must then start a page of memory and a multiple of STORE_UNCACHED_ALIGNMENT in the
 * object, and have room for its size rounded up to such a multiple. */
void store_bypass_cache(const store_object *opened);

/* Closing a closed object does nothing. */
void store_close(store_object *opened);

typedef struct store_item {
    const char *key;
    uint64_t size_bytes;
} store_item;

typedef struct store_listing {
    store_item *items; /* in the order of strcmp */
    size_t count;
    size_t capacity;
    arena keys;
} store_listing;

/* On failure there is nothing to free. */
ckptd_code store_list(store from, store_listing *listing, ckptd_error *error);
void store_listing_free(store_listing *listing);

/* ---- Writing ----
 *
 * What these have done is durable once they return. If an object has the key already, it stays as
 * it is, *created is false, and that is no failure. Of several who try at once, one creates it. */

/* Zeroed, it is closed. */
typedef struct store_writer {
    store to;
    void *state;         /* the back end's; NULL when closed */
    uint64_t size_bytes; /* so far */
    char key[NAME_MAX + 1];
} store_writer;

/* Begins an object that nobody sees until store_finish. On failure the writer is closed. */
ckptd_code store_create(store to, const char *key, store_writer *writer, ckptd_error *error);
/* After a failure, only store_abort may follow. */
ckptd_code store_append(store_writer *writer, const void *data, size_t size_bytes,
                        ckptd_error *error);
/* Closes the writer, whatever the result. */
ckptd_code store_finish(store_writer *writer, bool *created, ckptd_error *error);
/* Throws away what was appended. For a closed writer it does nothing. */
void store_abort(store_writer *writer);

/* All of the above for an object that lies in memory. */
ckptd_code store_put_if_absent(store to, const char *key, const void *data, size_t size_bytes,
                               bool *created, ckptd_error *error);

/* Gives `to` an object with the bytes of another. They are shared where the back end can do that,
 * and otherwise copied. Either object may then be removed without harm to the other. */
ckptd_code store_clone(store from, const char *key, store to, const char *new_key, bool *created,
                       ckptd_error *error);

/* One that is not there is fine. */
ckptd_code store_remove(store from, const char *key, ckptd_error *error);

/* ---- For back ends ----
 *
 * store.c checks the keys and the ranges first, and fills in the common fields of an object or a
 * writer. tests/unit/common/test_store.c holds every back end to the promises above. */

typedef struct store_backend {
    /* Sets the object's state and sizes. */
    ckptd_code (*open)(store_object *opened, ckptd_error *error);
    ckptd_code (*read)(const store_object *opened, void *data, size_t size_bytes, uint64_t offset,
                       ckptd_error *error);
    void (*bypass_cache)(const store_object *opened); /* NULL if there is no cache */
    void (*close)(store_object *opened);
    /* Calls store_listing_add for each object, in any order. */
    ckptd_code (*list)(store from, store_listing *listing, ckptd_error *error);

    /* Sets the writer's state. */
    ckptd_code (*create)(store_writer *writer, ckptd_error *error);
    ckptd_code (*append)(store_writer *writer, const void *data, size_t size_bytes,
                         ckptd_error *error);
    ckptd_code (*publish)(store_writer *writer, bool *created, ckptd_error *error);
    /* Comes last for every writer, whether or not it was published. */
    void (*release)(store_writer *writer);

    /* `to` has the same back end. CKPTD_ERR_UNSUPPORTED has the bytes copied instead. */
    ckptd_code (*share)(const store_object *source, store to, const char *key, bool *created,
                        ckptd_error *error);
    ckptd_code (*remove)(store from, const char *key, ckptd_error *error);
} store_backend;

/* It copies the key. */
ckptd_code store_listing_add(store_listing *listing, const char *key, uint64_t size_bytes,
                             ckptd_error *error);

#endif
