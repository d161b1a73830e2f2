/* Files in a folder: whole reads and writes, and the one way to make a file durable. */
#ifndef CKPTD_FS_FILE_H
#define CKPTD_FS_FILE_H

#include "common/fs/folder.h"

typedef struct file {
    int fd;                 /* owned; -1 when closed */
    const folder *parent;   /* must outlive the file */
    size_t preferred_bytes; /* of one read, as the filesystem tells file_open */
    char name[NAME_MAX + 1];
} file;

#define FILE_CLOSED ((file){.fd = -1})

#define FILE_LINK_REFUSAL                                                                        \
    "%s/%s is a symbolic link, and those are not followed inside a checkpoint: copy the folder " \
    "with `cp -rL`"

/* Opens a regular file to read, and gives its size. A link is not followed. */
ckptd_code file_open(const folder *parent, const char *name, file *opened, uint64_t *size_bytes,
                     ckptd_error *error);

/* Reads up to `size` bytes from the start of the file at a path that a user gave, following links.
 * Returns how many, which is 0 after any failure. */
size_t file_peek(const char *path, void *data, size_t size);

/* Reads exactly `size` bytes. A file that ends before them is CKPTD_ERR_DAMAGED. */
ckptd_code file_read(const file *opened, void *data, size_t size, uint64_t offset,
                     ckptd_error *error);

/* Has file_read_uncached go to the disk, as far as the filesystem allows. */
void file_bypass_cache(const file *opened);
/* Like file_read. `data` and `offset` are multiples of file_alignment(), and there is room for
 * `size` rounded up to one. */
ckptd_code file_read_uncached(const file *opened, void *data, size_t size, uint64_t offset,
                              ckptd_error *error);

/* Creates a file that must not exist. With `direct`, it bypasses the page cache where the
 * filesystem allows that; addresses, sizes and offsets should then be multiples of
 * file_alignment(). */
ckptd_code file_create(const folder *parent, const char *name, bool direct, file *created,
                       ckptd_error *error);
/* Ends direct I/O. */
void file_use_cache(const file *opened);
/* Creates a file under a fresh name, for file_publish. */
ckptd_code file_create_draft(const folder *parent, file *created, ckptd_error *error);
#define FILE_DRAFT_PREFIX ".draft-"
bool file_is_draft(const char *name);

#define FILE_MAX_ALIGNMENT 65536
size_t file_alignment(void);

/* Several threads may write one file at once. */
ckptd_code file_write(const file *opened, const void *data, size_t size, uint64_t offset,
                      ckptd_error *error);

/* Allocates space ahead, which lets direct writes run side by side. It is only a hint. */
void file_reserve(const file *opened, uint64_t size_bytes);
ckptd_code file_truncate(const file *opened, uint64_t size_bytes, ckptd_error *error);

/* Whether a file that is still in use should have its times set, for filesystems that purge by age.
 */
bool file_is_stale(const struct stat *status);

/* Sets its time to now, if it can. */
void file_touch(const file *opened);

/* After a failure the file must be thrown away. */
ckptd_code file_sync(const file *opened, ckptd_error *error);

/* Syncs and closes. After a failure the file's bytes are lost, so it must be thrown away. */
ckptd_code file_finish(file *opened, ckptd_error *error);

/* Finishes a draft and syncs the folder, and only then gives the draft its name. Whoever sees the
 * name can rely on this file and on all that was finished in the folder before it. */
ckptd_code file_publish(file *draft, const char *name, ckptd_error *error);

/* Creates a small file that must not exist. Other nodes can read it then, with or without a sync.
 */
ckptd_code file_put(const folder *parent, const char *name, const void *data, size_t size,
                    bool syncs, ckptd_error *error);

/* Closes without syncing, and reports a write that fails only then. */
ckptd_code file_close_written(file *opened, ckptd_error *error);

/* Closes without syncing. Closing a closed file does nothing. */
void file_close(file *opened);

#endif
