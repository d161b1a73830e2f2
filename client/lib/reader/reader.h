/* A reader: one checkpoint, open and checked as far as its index, and the way on to older ones. */
#ifndef CKPTD_LIB_READER_READER_H
#define CKPTD_LIB_READER_READER_H

#include <stdatomic.h>

#include "client/lib/reader/slot_source.h"
#include "client/lib/reader/source.h"
#include "common/format/checkpoint_index.h"

struct ckptd_reader {
    ckptd_read_options options; /* with the defaults filled in */
    bool is_for_job;            /* it was opened through a handle */
    bool is_one_of_many;        /* ranks, which must not choose differently */
    source from;
    size_t position; /* in from.list, of the checkpoint at hand */
    unsigned restarts;
    size_t damaged_count;
    ckptd_error newest_damage;
    size_t unhealthy_count;
    bool is_unhealthy;  /* the checkpoint at hand would not load for that reason alone */
    bool wrote_targets; /* some read has got as far as the caller's memory */

    bool loaded; /* whether the rest is valid */
    folder checkpoint;
    manifest root;
    checkpoint_index index;
    ckptd_info info;
    slot_source memory;
    _Atomic uint64_t memory_bytes; /* read from there */
};

/* Opens a reader on a run that is open already. */
ckptd_code reader_open_run(const folder *run, const ckptd_read_options *options,
                           bool is_one_of_many, ckptd_reader **reader, ckptd_error *error);

/* Fails unless the reader has a checkpoint. */
ckptd_code reader_check(const ckptd_reader *reader, ckptd_error *error);

/* Call it on the failure of a read: what looks like damage may be the checkpoint's removal. */
ckptd_code reader_explain(const ckptd_reader *reader, ckptd_error *error);

/* How many reads in this process have met damage or an I/O error. */
uint64_t reader_faults_met(void);

#endif
