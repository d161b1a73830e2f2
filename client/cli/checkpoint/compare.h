/* Comparing the values of two stored tensors, a piece at a time. */
#ifndef CKPTD_CLI_CHECKPOINT_COMPARE_H
#define CKPTD_CLI_CHECKPOINT_COMPARE_H

#include <stdbool.h>

#include "ckptd.h"

/* Elements are equal if their values are: two NaNs are, and so are the two zeros. */
typedef struct difference {
    uint64_t elements;
    uint64_t differing;
    uint64_t nan_on_one_side; /* these differ, and do not count for `largest` */
    bool is_measured;         /* false for opaque entries and packed pairs */
    double largest;           /* absolute; for complex numbers, the distance */
} difference;

/* One side: a checkpoint, and the entry at hand. */
typedef struct compare_side {
    ckptd_reader *reader;
    const ckptd_entry *entry;
    char *piece; /* COMPARE_PIECE_BYTES */
} compare_side;

#define COMPARE_PIECE_BYTES ((size_t)32 << 20)

bool compare_same_shape(const ckptd_entry *a, const ckptd_entry *b);

/* Whether the shapes are the same, and the dtypes either the same or of one kind of number. */
bool compare_is_possible(const ckptd_entry *a, const ckptd_entry *b);

ckptd_code compare_values(const compare_side *a, const compare_side *b, difference *found,
                          ckptd_error *error);

#endif
