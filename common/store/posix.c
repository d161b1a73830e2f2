/* An open object keeps its descriptor, so that reading it costs one call, the kernel reads ahead,
 * and it can still be read after its removal.
 *
 * A new object is written and synced as a draft, and gets its key by a hard link, which fails if
 * the name is taken. A filesystem without links gets a look and a rename instead: there, two
 * writers of one key at the same moment may both believe that they created it. A crash leaves at
 * most a draft, which is no object. */
#include "common/store/posix.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/fs/file.h"

static_assert(STORE_UNCACHED_ALIGNMENT % FILE_MAX_ALIGNMENT == 0, "uncached reads can be direct");

typedef struct open_file {
    file input;
    bool is_uncached;
} open_file;

/* file_open looks only at the last level. */
static ckptd_code refuse_linked_folders(const folder *directory, const char *key,
                                        ckptd_error *error)
{
    for (const char *end = strchr(key, '/'); end != NULL; end = strchr(end + 1, '/')) {
        char parent[NAME_MAX + 1];
        snprintf(parent, sizeof parent, "%.*s", (int)(end - key), key);
        struct stat status;
        TRY(folder_stat(directory, parent, &status, error));
        if (S_ISLNK(status.st_mode)) {
            return error_set(error, CKPTD_ERR_IO, FILE_LINK_REFUSAL, directory->path, parent);
        }
    }
    return CKPTD_OK;
}

static ckptd_code posix_open(store_object *opened, ckptd_error *error)
{
    TRY(refuse_linked_folders(opened->from.context, opened->key, error));
    open_file *state = calloc(1, sizeof *state);
    if (state == NULL) {
        return error_no_memory(error);
    }
    if (file_open(opened->from.context, opened->key, &state->input, &opened->size_bytes, error) !=
        CKPTD_OK) {
        free(state);
        return error_code(error);
    }
    opened->preferred_read_bytes = state->input.preferred_bytes;
    opened->state = state;
    return CKPTD_OK;
}

static ckptd_code posix_read(const store_object *opened, void *data, size_t size_bytes,
                             uint64_t offset, ckptd_error *error)
{
    const open_file *state = opened->state;
    if (state->is_uncached) {
        return file_read_uncached(&state->input, data, size_bytes, offset, error);
    }
    return file_read(&state->input, data, size_bytes, offset, error);
}

static void posix_bypass_cache(const store_object *opened)
{
    open_file *state = opened->state;
    file_bypass_cache(&state->input);
    state->is_uncached = true;
}

static void posix_close(store_object *opened)
{
    open_file *state = opened->state;
    file_close(&state->input);
    free(state);
}

static ckptd_code posix_list(store from, store_listing *listing, ckptd_error *error)
{
    const folder *directory = from.context;
    folder_items names;
    TRY(folder_list(directory, &names, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < names.count; i++) {
        const char *name = names.items[i].name;
        if (name[0] == '.') {
            continue;
        }
        struct stat status;
        code = folder_stat(directory, name, &status, error);
        if (code == CKPTD_ERR_NOT_FOUND) {
            code = CKPTD_OK; /* removed meanwhile */
        } else if (code == CKPTD_OK && S_ISREG(status.st_mode)) {
            code = store_listing_add(listing, name, (uint64_t)status.st_size, error);
        }
    }
    folder_items_free(&names);
    return code;
}

static ckptd_code posix_create(store_writer *writer, ckptd_error *error)
{
    file *draft = malloc(sizeof *draft);
    if (draft == NULL) {
        return error_no_memory(error);
    }
    if (file_create_draft(writer->to.context, draft, error) != CKPTD_OK) {
        free(draft);
        return error_code(error);
    }
    writer->state = draft;
    return CKPTD_OK;
}

static ckptd_code posix_append(store_writer *writer, const void *data, size_t size_bytes,
                               ckptd_error *error)
{
    return file_write(writer->state, data, size_bytes, writer->size_bytes, error);
}

/* CKPTD_ERR_UNSUPPORTED if the filesystem makes no such link. */
static ckptd_code link_if_absent(const folder *from, const char *name, const folder *to,
                                 const char *key, bool *created, ckptd_error *error)
{
    const int number = folder_hard_link(from, name, to, key);
    *created = number == 0;
    if (number == 0 || number == EEXIST) {
        return CKPTD_OK;
    }
    error_format_errno(error, number, "linking %s/%s", to->path, key);
    if (folder_lacks_hard_links(number) || number == EMLINK) {
        error->code = CKPTD_ERR_UNSUPPORTED;
    }
    return error_code(error);
}

static ckptd_code posix_publish(store_writer *writer, bool *created, ckptd_error *error)
{
    const folder *directory = writer->to.context;
    file *draft = writer->state;
    struct stat written;
    TRY(file_finish(draft, error));
    TRY(folder_stat(directory, draft->name, &written, error));
    const ckptd_code linking =
        link_if_absent(directory, draft->name, directory, writer->key, created, error);
    if (linking != CKPTD_ERR_UNSUPPORTED) {
        TRY(linking);
    }
    if (!*created) {
        struct stat found;
        const ckptd_code code = folder_stat(directory, writer->key, &found, error);
        if (code == CKPTD_ERR_NOT_FOUND) {
            TRY(folder_rename(directory, draft->name, writer->key, error));
            *created = true;
        } else {
            TRY(code);
            /* NFS answers "it exists" to its own repeated request. */
            *created = found.st_ino == written.st_ino;
        }
    }
    return folder_sync(directory, error);
}

static void posix_release(store_writer *writer)
{
    file *draft = writer->state;
    ckptd_error ignored;
    file_close(draft);
    folder_remove(draft->parent, draft->name, &ignored);
    free(draft);
}

/* The file's count of names has changed, and is its own to sync. */
static ckptd_code posix_share(const store_object *source, store to, const char *key, bool *created,
                              ckptd_error *error)
{
    const folder *directory = to.context;
    TRY(link_if_absent(source->from.context, source->key, directory, key, created, error));
    if (*created) {
        file linked;
        uint64_t size_bytes = 0;
        TRY(file_open(directory, key, &linked, &size_bytes, error));
        TRY(file_finish(&linked, error));
    }
    return folder_sync(directory, error);
}

static ckptd_code posix_remove(store from, const char *key, ckptd_error *error)
{
    const folder *directory = from.context;
    struct stat status;
    const ckptd_code code = folder_stat(directory, key, &status, error);
    if (code == CKPTD_OK && S_ISREG(status.st_mode)) {
        TRY(folder_remove(directory, key, error));
    } else if (code != CKPTD_ERR_NOT_FOUND) {
        TRY(code);
    }
    return folder_sync(directory, error);
}

static const store_backend posix_backend = {
    .open = posix_open,
    .read = posix_read,
    .bypass_cache = posix_bypass_cache,
    .close = posix_close,
    .list = posix_list,
    .create = posix_create,
    .append = posix_append,
    .publish = posix_publish,
    .release = posix_release,
    .share = posix_share,
    .remove = posix_remove,
};

store posix_store(const folder *directory)
{
    assert(directory->fd >= 0);
    return (store){&posix_backend, (void *)directory, directory->path, false};
}
