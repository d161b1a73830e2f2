#include "common/reader/checkpoint_reader.h"

#include <stdlib.h>
#include <string.h>

#include "common/format/side_file.h"
#include "common/reader/verify.h"
#include "common/reader/views.h"
#include "common/util/hooks.h"
#include "common/util/thread.h"

/* Even on two cores, four threads keep a cold disk busy while others decode. */
enum { MIN_THREADS = 4, MAX_THREADS = 16 };

static unsigned thread_count(uint64_t wanted)
{
    if (wanted != 0) {
        return (unsigned)size_min(wanted, THREAD_MAX_TEAM);
    }
    return (unsigned)size_min(size_max(thread_cpu_count(), MIN_THREADS), MAX_THREADS);
}

void checkpoint_reader_warn_of_edits(const checkpoint_reader *reader, const ckptd_hooks *hooks)
{
    const checkpoint_index *index = &reader->index;
    for (size_t i = 0; i < index->files.count; i++) {
        if (index->files.items[i].is_edited) {
            hooks_warn(hooks,
                       "%s/%s has changed since it was saved. It is taken as edited by hand, and "
                       "used as it is now",
                       reader->checkpoint.location, index->files.items[i].entry.name);
        }
    }
}

static ckptd_code load(checkpoint_reader *reader, const manifest *root,
                       const checkpoint_reader_options *options, ckptd_error *error)
{
    checkpoint_index *index = &reader->index;
    const uint32_t ranks = root->meta.ranks;
    const uint32_t viewer = root->meta.is_capture ? 0 : (uint32_t)(options->rank % ranks);
    TRY(checkpoint_index_load(reader->checkpoint, root->indexes, ranks, viewer, index, error));
    if (!options->opens_packs_lazily) {
        TRY(checkpoint_index_check_packs(reader->checkpoint, index, error));
    }
    reader->failed_packs = calloc(index->packs.count + 1, sizeof *reader->failed_packs);
    if (reader->failed_packs == NULL) {
        return error_no_memory(error);
    }
    checkpoint_reader_warn_of_edits(reader, &reader->hooks);
    return CKPTD_OK;
}

ckptd_code checkpoint_reader_open(checkpoint_reader *reader, store checkpoint, const manifest *root,
                                  const checkpoint_reader_options *options, ckptd_error *error)
{
    *reader = (checkpoint_reader){.checkpoint = checkpoint,
                                  .threads = thread_count(options->threads),
                                  .hooks = options->hooks};
    const ckptd_code code = load(reader, root, options, error);
    if (code != CKPTD_OK) {
        checkpoint_reader_close(reader);
    }
    return code;
}

static read_pool_input pool_input(const checkpoint_reader *reader)
{
    return (read_pool_input){reader->checkpoint, &reader->index, reader->threads, &reader->hooks,
                             reader->failed_packs};
}

ckptd_code checkpoint_reader_read(checkpoint_reader *reader, const ckptd_tensor *tensors,
                                  size_t count, const device_upload *upload, ckptd_error *error)
{
    const read_pool_input from = pool_input(reader);
    TRY(fetch_tensors(&from, &reader->cache, upload, tensors, count, &reader->counters, error));
    return views_fetch(&from, upload, tensors, count, &reader->counters, error);
}

ckptd_code checkpoint_reader_read_file(const checkpoint_reader *reader, const char *name,
                                       void *data, ckptd_error *error)
{
    for (size_t i = 0; i < reader->index.files.count; i++) {
        const stored_file *side = &reader->index.files.items[i];
        if (strcmp(side->entry.name, name) == 0) {
            return side_file_read(reader->checkpoint, name, &side->record, data, error);
        }
    }
    return error_set(error, CKPTD_ERR_MISMATCH, "%s has no side file '%.200s'",
                     reader->checkpoint.location, name);
}

ckptd_code checkpoint_reader_verify(const checkpoint_reader *reader, ckptd_error *error)
{
    const read_pool_input from = pool_input(reader);
    return verify_packs(&from, error);
}

void checkpoint_reader_drop_cache(checkpoint_reader *reader)
{
    if (reader->cache.close != NULL) {
        reader->cache.close(reader->cache.context);
    }
    reader->cache = (chunk_cache){0};
}

void checkpoint_reader_close(checkpoint_reader *reader)
{
    checkpoint_reader_drop_cache(reader);
    checkpoint_index_free(&reader->index);
    free(reader->failed_packs);
    *reader = (checkpoint_reader){0};
}
