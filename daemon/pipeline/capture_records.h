/* Each stock file that the daemon writes into a capture leaves a record there: a hidden folder with
 * the index of that file alone. The capture's index is made from these, by whichever daemon gets
 * that far, and the commit removes them with the other drafts. */
#ifndef CKPTD_DAEMON_PIPELINE_CAPTURE_RECORDS_H
#define CKPTD_DAEMON_PIPELINE_CAPTURE_RECORDS_H

#include "common/format/index_entry.h"

/* Of the rank's file with that number. */
short_name capture_record_name(uint32_t rank, uint64_t number);

/* It needs no sync, since a capture without its index does not outlive its trainers. */
ckptd_code capture_record_write(const folder *capture, const char *name, const buffer *index,
                                ckptd_error *error);

ckptd_code capture_record_read(const folder *capture, const char *name,
                               const index_entry_handlers *handlers, void *context,
                               ckptd_error *error);

/* CKPTD_ERR_NOT_FOUND unless each of the rank's first `count` files has left a record. */
ckptd_code capture_records_check(const folder *capture, uint32_t rank, uint64_t count,
                                 ckptd_error *error);

typedef struct capture_record {
    const char *name;
    pack_line line;
} capture_record;

/* Zeroed, it is empty. */
typedef struct capture_records {
    capture_record *items; /* by path */
    size_t count;
    size_t capacity;
    arena memory;
} capture_records;

/* Of all ranks. Whatever the result, capture_records_free must follow. */
ckptd_code capture_records_read(const folder *capture, capture_records *all, ckptd_error *error);

/* The record of the file at `path`, if that has not been touched since; else NULL. */
const capture_record *capture_records_find_untouched(const capture_records *all, const char *path,
                                                     const struct stat *status);

/* One of a file with these contents, wherever that was written; or NULL. */
const capture_record *capture_records_find_contents(const capture_records *all,
                                                    const file_record *contents);

void capture_records_free(capture_records *all);

#endif
