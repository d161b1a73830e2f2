/* A file that a user gave. Links are followed, and another process may be changing it. */
#ifndef CKPTD_CLI_CHECKPOINT_INPUT_FILE_H
#define CKPTD_CLI_CHECKPOINT_INPUT_FILE_H

#include <sys/stat.h>

#include "common/util/buffer.h"

typedef struct input_file {
    int fd;           /* owned; -1 when closed */
    const char *path; /* the caller's */
    uint64_t size_bytes;
    struct timespec modified;
} input_file;

/* True for a link that leads nowhere, too. */
bool input_file_exists(const char *path);

ckptd_code input_file_open(const char *path, input_file *opened, ckptd_error *error);

/* Fails if the file has changed since it was opened, even if the bytes could be read. */
ckptd_code input_file_read(const input_file *opened, void *data, uint64_t size_bytes,
                           uint64_t offset, ckptd_error *error);

void input_file_close(input_file *opened);

/* Reads all of a file into `memory`. */
ckptd_code input_file_load(const char *path, uint64_t max_bytes, arena *memory, const char **data,
                           uint64_t *size_bytes, ckptd_error *error);

#endif
