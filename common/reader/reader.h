/* What is behind a ckptd_reader: the checkpoint that the options choose at a path, and the way on
 * to older ones. The public functions in client/lib/api/reader.c check their arguments and call
 * these.
 */
#ifndef CKPTD_READER_READER_H
#define CKPTD_READER_READER_H

#include "common/format/required_file.h"
#include "common/reader/checkpoint_reader.h"
#include "common/reader/selection.h"

struct ckptd_reader {
    ckptd_read_options options;
    bool is_for_job;     /* it was opened through a handle */
    bool is_one_of_many; /* ranks, which must not choose differently */
    source from;
    catalog_item *item; /* in from.list: the checkpoint at hand */
    unsigned restarts;
    rejected_items rejected;
    size_t damaged_count;
    ckptd_error newest_damage;
    size_t unhealthy_count;
    bool is_unhealthy;  /* the checkpoint at hand would not load for that reason alone */
    bool wrote_targets; /* a read of any checkpoint has got as far as the caller's memory */

    bool loaded;       /* whether the rest is valid */
    folder checkpoint; /* of a lone file, it is closed and has the file's path */
    lone_file *file;
    checkpoint_reader current;
    ckptd_info info;
};

/* Both set *reader to NULL on failure. The second is for a job, whose run is open already. */
ckptd_code reader_open(const char *path, const ckptd_read_options *options, ckptd_reader **reader,
                       ckptd_error *error);
ckptd_code reader_open_run(const folder *run, const ckptd_read_options *options,
                           bool is_one_of_many, ckptd_reader **reader, ckptd_error *error);
/* NULL is fine. */
void reader_close(ckptd_reader *reader);

/* The rest need a loaded reader, and do what the ckptd_reader_ function of their name does. A read
 * that fails because its checkpoint was removed gives CKPTD_ERR_NOT_FOUND, and not damage. */

size_t reader_count(const ckptd_reader *reader);
const ckptd_entry *reader_entry(const ckptd_reader *reader, size_t index);
const ckptd_entry *reader_find(const ckptd_reader *reader, const char *name);
const ckptd_file *reader_file(const ckptd_reader *reader, size_t index);

/* `upload` may be NULL if all tensors are in host memory. */
ckptd_code reader_read(ckptd_reader *reader, const ckptd_tensor *tensors, size_t count,
                       const device_upload *upload, ckptd_error *error);
ckptd_code reader_read_file(ckptd_reader *reader, const char *name, void *data, ckptd_error *error);
ckptd_code reader_verify(ckptd_reader *reader, ckptd_error *error);
ckptd_code reader_fall_back(ckptd_reader *reader, ckptd_error *error);

/* Reads all of an opaque entry, and puts a NUL after it. After success the caller frees *bytes. */
ckptd_code reader_read_opaque(ckptd_reader *reader, const ckptd_entry *entry, char **bytes,
                              ckptd_error *error);

/* Whether it is a bare storage whose values are known by the names of its views. */
bool reader_is_named_by_views(const ckptd_reader *reader, const ckptd_entry *entry);

/* The files of a capture that are no side files; NULL past the last. */
const stored_pack *reader_captured_file(const ckptd_reader *reader, size_t index);

/* Reads and checks all of one of those, or of a side file. It must be listed. */
ckptd_code reader_pass_file(ckptd_reader *reader, const char *path, const file_pass *pass,
                            ckptd_error *error);

#endif
