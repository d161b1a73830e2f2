/* Lists of copies into a slot. */
#ifndef CKPTD_LIB_STAGING_COPY_LIST_H
#define CKPTD_LIB_STAGING_COPY_LIST_H

#include "client/lib/cuda/staging.h"
#include "common/util/buffer.h"

typedef struct placed_copy {
    cuda_copy copy;  /* without its target */
    uint64_t offset; /* in the slot's data */
    bool deferred;
    const ckptd_tensor *reordered; /* its tensor, if that is not row-major */
} placed_copy;

/* In order of offset. Start from zero. */
typedef struct copy_list {
    ARRAY(placed_copy) all;
    uint64_t size_bytes;
} copy_list;

/* Bytes [from, to) of the data, and where the first of them goes. */
typedef struct copy_range {
    uint64_t from;
    uint64_t to;
    char *target;
} copy_range;

typedef ARRAY(cuda_copy) copy_parts;

/* These four are false if memory ran out. */
bool copy_list_add(copy_list *list, const placed_copy *added);
bool copy_list_move_deferred(copy_list *list, copy_list *deferred);
bool copy_list_move_reordered(copy_list *list, copy_list *reordered);
/* Appends what lies in the range, with its targets. */
bool copy_list_select(const copy_list *list, const copy_range *range, copy_parts *parts);

/* The copies that lie at least partly in the range are those from *first up to *end. */
void copy_list_find(const copy_list *list, const copy_range *range, size_t *first, size_t *end);

/* The first piece of the range that holds any of the list's bytes; empty if there is none. */
copy_range copy_list_next_piece(const copy_list *list, const copy_range *range,
                                uint64_t piece_bytes);

/* Copies what lies in the range from host memory, on up to `threads` threads. */
void copy_list_run(const copy_list *list, const copy_range *range, unsigned threads);

/* How many of `threads` are worth starting for so many bytes. */
unsigned copy_list_team_size(uint64_t size_bytes, unsigned threads);

void copy_list_free(copy_list *list);

#endif
