/* A rank's index: one JSON object per line. The first line describes the save, the last has the
 * totals and the checksum, and between them stands a line per tensor, pack and side file. It is
 * written and read as a stream, so its size costs no memory. */
#ifndef CKPTD_FORMAT_INDEX_H
#define CKPTD_FORMAT_INDEX_H

#include "common/format/meta.h"
#include "common/format/stock_file.h"
#include "common/fs/file.h"
#include "common/store/store.h"
#include "common/util/size.h"

/* Room for the chunks of the largest tensor. */
#define INDEX_MAX_LINE_BYTES (8 * MIB)

typedef struct index_totals {
    uint64_t tensors;
    uint64_t further_shards; /* lines that repeat a name, and so do not count as tensors */
    uint64_t raw_bytes;
    uint64_t stored_bytes;
    uint64_t nan_tensors;
    uint64_t linked_bytes; /* of the stored ones, those in packs that were not written again */
} index_totals;

static inline uint64_t index_new_bytes(const index_totals *totals)
{
    return totals->stored_bytes - size_min(totals->linked_bytes, totals->stored_bytes);
}

/* As the field "totals" of the root object. */
void index_write_totals(const index_totals *totals, json_out *out);
index_totals index_read_totals(json_in *in, const cJSON *root);

/* Where one chunk is stored. */
typedef struct chunk_place {
    uint64_t offset;
    uint32_t pack;
    uint32_t stored_bytes;
    hash128 hash; /* of the raw bytes */
} chunk_place;

/* ---- Writing ---- */

/* The `add` calls cannot fail: a failure is kept for index_flush or index_finish. */
typedef struct index_writer {
    hash_stream hash; /* of what has been written */
    file draft;
    uint32_t rank;
    uint64_t written_bytes;
    buffer text;
    uint64_t chunks_left;
    bool tensor_has_nan;
    uint64_t opaque_count; /* since the last stock file */
    index_totals totals;
} index_writer;

/* Whatever the result, index_writer_free must follow. With no folder, all of the index stays in
 * `text`. */
ckptd_code index_begin(index_writer *writer, const folder *save, uint32_t rank,
                       const save_meta *meta, const char *codec, ckptd_error *error);
/* One index_add_chunk for each of the tensor's chunks must come before the next tensor. */
void index_add_tensor(index_writer *writer, const ckptd_tensor *tensor);
void index_add_chunk(index_writer *writer, const chunk_place *chunk, bool has_nan);
/* Says how many of the tensors that were added have the name of an earlier one. */
void index_count_further_shards(index_writer *writer, uint64_t count);
/* A side file that has been finished. Not while a tensor has chunks to come. */
void index_add_file(index_writer *writer, const char *name, const file_record *record);
/* Packs are numbered from 0, and added in that order. Not while a tensor has chunks to come. */
void index_add_pack(index_writer *writer, uint32_t pack, const file_record *record, bool is_linked);
/* The same for a file with a path. It holds the tensors that were added since the last pack. */
void index_add_stock_file(index_writer *writer, const pack_line *line);
/* Writes the lines so far if they have grown large. */
ckptd_code index_flush(index_writer *writer, ckptd_error *error);
/* Publishes the index, which declares the rank's part complete. Its packs must be finished. */
ckptd_code index_finish(index_writer *writer, ckptd_error *error);
void index_writer_free(index_writer *writer);

/* ---- Reading ---- */

typedef ckptd_code (*index_visitor)(void *context, const char *line, size_t length,
                                    ckptd_error *error);

/* Passes each line to `visit`, checks the checksum, and gives the file's size and hash. If
 * `expected` is not NULL, the file must match it. Damage outranks a visitor's failure. */
ckptd_code index_scan(store checkpoint, uint32_t rank, const file_record *expected,
                      index_visitor visit, void *context, file_record *found, ckptd_error *error);

/* Reads which save rank 0's index is of, and checks the index alone. `meta` points into `memory`,
 * and is zeroed on failure. */
ckptd_code index_read_meta(store checkpoint, arena *memory, save_meta *meta, ckptd_error *error);

/* What a commit needs to know of a part. */
typedef struct index_summary {
    save_meta meta;
    index_totals totals;
    file_record record;
} index_summary;

/* Also checks that every pack and side file is there at its full size, unless it may have been
 * edited. `meta` points into `memory`. */
ckptd_code index_summarize(store save, uint32_t rank, arena *memory, index_summary *summary,
                           ckptd_error *error);

#endif
