/* Writes one rank's part of a save: its side files and packs, and then its index. */
#ifndef CKPTD_DAEMON_PIPELINE_PART_WRITER_H
#define CKPTD_DAEMON_PIPELINE_PART_WRITER_H

#include "daemon/pipeline/dedup.h"
#include "daemon/pipeline/encode_pool.h"
#include "daemon/pipeline/stream_window.h"

typedef struct part_writer_input {
    encode_pool *shared;
    pool *io;
    const folder *run;
    catalog *list; /* the run's */
    const folder *epoch;
    const folder *save;
    dedup_history *history;
    uint32_t rank;
    const save_meta *meta;
    ckptd_codec codec;
    const table *layout;
    const char *slot;
    stream_window *window;
    const ckptd_file *files;
    size_t file_count;
    _Atomic uint64_t *done_bytes; /* raw bytes that have reached the disk, for others to watch */
    _Atomic uint64_t *heartbeats; /* rises while it gets on without that */
    ckptd_error *warning;         /* set if the save succeeds in spite of damage elsewhere */
} part_writer_input;

/* Blocks until the part is synced or has failed. Either way, no task of it is left running. */
ckptd_code part_writer_write(const part_writer_input *input, ckptd_error *error);

#endif
