/* Reads one checkpoint from any store. It knows nothing of runs, directories, slots or CUDA, so the
 * daemon can use it too. reader.h chooses among a run's checkpoints, and is built on this.
 *
 * It serves one thread at a time. Each read starts its own threads, and ends them. */
#ifndef CKPTD_READER_CHECKPOINT_READER_H
#define CKPTD_READER_CHECKPOINT_READER_H

#include "common/reader/fetch.h"

/* Zeroed, they are the defaults. */
typedef struct checkpoint_reader_options {
    uint64_t rank;    /* whose own tensors are seen, modulo the checkpoint's ranks */
    uint64_t threads; /* 0 for as many as suit the machine */
    /* Packs are not checked for their size at once, but when they are first read. */
    bool opens_packs_lazily;
    ckptd_hooks hooks;
} checkpoint_reader_options;

/* Zeroed, it is closed. */
typedef struct checkpoint_reader {
    store checkpoint;
    checkpoint_index index;
    unsigned threads;
    ckptd_hooks hooks;
    chunk_cache cache; /* the owner may set it while this is open; closing this closes it */
    fetch_counters counters;
    atomic_bool *failed_packs; /* as in read_pool_input */
} checkpoint_reader;

/* Loads and checks the indexes that `root` lists, and the side files, and warns of those that were
 * edited. It borrows the store, but not the manifest. On failure it is closed. */
ckptd_code checkpoint_reader_open(checkpoint_reader *reader, store checkpoint, const manifest *root,
                                  const checkpoint_reader_options *options, ckptd_error *error);

/* Gives those warnings again, to other hooks. */
void checkpoint_reader_warn_of_edits(const checkpoint_reader *reader, const ckptd_hooks *hooks);

/* As ckptd_reader_read. `upload` may be NULL if all tensors are in host memory. */
ckptd_code checkpoint_reader_read(checkpoint_reader *reader, const ckptd_tensor *tensors,
                                  size_t count, const device_upload *upload, ckptd_error *error);

/* As ckptd_reader_read_file. */
ckptd_code checkpoint_reader_read_file(const checkpoint_reader *reader, const char *name,
                                       void *data, ckptd_error *error);

/* As ckptd_reader_verify. */
ckptd_code checkpoint_reader_verify(const checkpoint_reader *reader, ckptd_error *error);

/* Has later reads use the store alone. */
void checkpoint_reader_drop_cache(checkpoint_reader *reader);

void checkpoint_reader_close(checkpoint_reader *reader);

#endif
