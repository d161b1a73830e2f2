/* Reading the files that a checkpoint must have, where absence, a wrong size or a wrong hash proves
 * damage. */
#ifndef CKPTD_FORMAT_REQUIRED_FILE_H
#define CKPTD_FORMAT_REQUIRED_FILE_H

#include "common/format/checksum.h"
#include "common/store/store.h"

/* On failure the object is closed. */
ckptd_code required_file_open_any_size(store checkpoint, const char *name, store_object *opened,
                                       ckptd_error *error);
ckptd_code required_file_open(store checkpoint, const char *name, uint64_t size_bytes,
                              store_object *opened, ckptd_error *error);

/* How required_file_check goes through a file. */
typedef struct file_pass {
    char *buffer;
    size_t read_bytes;   /* at a time */
    bool keeps_all;      /* `buffer` takes the whole file, and not just one read */
    bool bypasses_cache; /* the first two must then suit store_bypass_cache */
    /* It is given each piece, and may fail the pass. It may be NULL. */
    ckptd_code (*on_read)(void *context, const char *bytes, size_t size_bytes, uint64_t offset,
                          ckptd_error *error);
    void *context;
} file_pass;

/* Reads all of an open file. */
ckptd_code required_file_hash(const store_object *opened, const file_pass *pass, hash128 *hash,
                              ckptd_error *error);

/* Reads all of a file, and checks it against its record. */
ckptd_code required_file_check(store checkpoint, const char *name, const file_record *record,
                               const file_pass *pass, ckptd_error *error);

/* Puts the file's path before an error that came from its contents. It may be closed by now. */
ckptd_code required_file_blame(const store_object *opened, ckptd_error *error);

#endif
