/* A stock file that ckptd wrote outside any checkpoint, seen as the store of one. That has two
 * objects: the index which the file carries, and its contents. In those the index's room reads as
 * spaces, as it did when they were hashed. */
#ifndef CKPTD_INTEROP_LONE_FILE_H
#define CKPTD_INTEROP_LONE_FILE_H

#include "common/fs/file.h"
#include "common/interop/frame_state.h"
#include "common/store/store.h"

#define LONE_FILE_CONTENTS "contents"

/* For what is only done to runs and their checkpoints. It follows the file's name and "is". */
#define LONE_FILE_REFUSAL \
    "a lone file, which belongs to no run: read it by its path, and use cp, mv, rm or ln on it"

/* It must not be moved while it is open. It goes on reading the same file if that is replaced. */
typedef struct lone_file {
    char path[PATH_MAX];
    folder parent;
    file input;
    uint64_t size_bytes;
    stock_mark mark;
    buffer index;
} lone_file;

/* Whether `path` leads to a file that starts as ckptd's do. It may be damaged further on. */
bool lone_file_is_marked(const char *path);

/* Follows links. On failure there is nothing to close. */
ckptd_code lone_file_open(const char *path, lone_file **opened, ckptd_error *error);

/* Only for reading. */
store lone_file_store(lone_file *opened);

/* NULL is fine. */
void lone_file_close(lone_file *opened);

#endif
