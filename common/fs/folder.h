/* Open directories. Everything in a run is reached from one, never by an absolute path. */
#ifndef CKPTD_FS_FOLDER_H
#define CKPTD_FS_FOLDER_H

#include <limits.h>
#include <sys/stat.h>

#include "common/util/buffer.h"

typedef struct folder {
    int fd;              /* owned; -1 when closed */
    mode_t mode;         /* for what is made in it, before the process's umask */
    char path[PATH_MAX]; /* for messages only */
} folder;

#define FOLDER_CLOSED ((folder){.fd = -1})

/* Opens a path that a user gave: links are followed, and a URL is refused. */
ckptd_code folder_open(const char *path, folder *opened, ckptd_error *error);
/* The same, but first makes what is missing of the path, and makes all of the path durable. */
ckptd_code folder_create(const char *path, folder *opened, ckptd_error *error);
/* Takes ownership of a descriptor that was opened elsewhere. */
void folder_adopt(int fd, const char *path, folder *opened);

/* For a path that a user gave, to a directory or anything else. Both follow links. */
ckptd_code folder_resolve_path(const char *path, char resolved[PATH_MAX], ckptd_error *error);
ckptd_code folder_stat_path(const char *path, struct stat *status, ckptd_error *error);

/* The same directory and path, with a descriptor of its own. */
ckptd_code folder_reopen(const folder *original, folder *copy, ckptd_error *error);

/* These do not follow a link. `make` accepts a directory that is there already, and then clears
 * *made, which may be NULL. */
ckptd_code folder_open_in(const folder *parent, const char *name, folder *opened,
                          ckptd_error *error);
ckptd_code folder_make_in(const folder *parent, const char *name, folder *opened, bool *made,
                          ckptd_error *error);

/* Opens the directory that the link `name` leads to. */
ckptd_code folder_follow(const folder *parent, const char *name, folder *opened,
                         ckptd_error *error);

/* Closing a closed folder does nothing. */
void folder_close(folder *opened);

/* Has a filesystem that caches ask its server again about `parent`, and about each directory on the
 * way to `path` in it. The functions here do so themselves. */
void folder_refresh(const folder *parent, const char *path);

/* Whether that directory has gone. It is dearer than folder_stat, but is not misled by sshfs. */
bool folder_is_gone(const folder *parent, const char *name);

/* An empty name means the folder itself. A link is not followed. */
ckptd_code folder_stat(const folder *parent, const char *name, struct stat *status,
                       ckptd_error *error);

/* What a user without privileges may still write to its filesystem. */
ckptd_code folder_free_bytes(const folder *opened, uint64_t *free_bytes, ckptd_error *error);

typedef struct folder_item {
    const char *name;
    uint64_t inode;
    bool is_folder; /* false for a link to one */
    bool is_link;
} folder_item;

typedef struct folder_items {
    folder_item *items;
    size_t count;
    size_t capacity;
    arena names;
} folder_items;

/* In no particular order, without "." and "..". On failure there is nothing to free. */
ckptd_code folder_list(const folder *parent, folder_items *list, ckptd_error *error);
void folder_items_free(folder_items *list);

/* Makes the folder's entries durable. */
ckptd_code folder_sync(const folder *parent, ckptd_error *error);

/* Both are paths relative to `parent`. A name that the filesystem refuses is CKPTD_ERR_INVALID,
 * and a directory that it cannot rename CKPTD_ERR_UNSUPPORTED. */
ckptd_code folder_rename(const folder *parent, const char *from, const char *to,
                         ckptd_error *error);

/* CKPTD_ERR_UNSUPPORTED if the filesystem has no symbolic links. */
ckptd_code folder_make_link(const folder *parent, const char *name, const char *target,
                            ckptd_error *error);

/* Gives a file a second name, a hard link. Returns 0, or the errno, since refusals differ. */
int folder_hard_link(const folder *from, const char *name, const folder *to, const char *new_name);
/* Whether that errno says that no link will ever succeed there. */
bool folder_lacks_hard_links(int number);

/* A target that does not fit is cut short, and that of something other than a link is empty. */
ckptd_code folder_read_link(const folder *parent, const char *name, char *target, size_t room,
                            ckptd_error *error);

/* Removes a file, a link or a whole tree. One that is not there is fine. So is a directory that NFS
 * or FUSE keeps for a file that is still open: it stays, for a later call to remove. */
ckptd_code folder_remove(const folder *parent, const char *name, ckptd_error *error);

/* Whether it was an empty directory, and is removed. */
bool folder_remove_empty(const folder *parent, const char *name);

#endif
