/* A file becomes durable in three steps: write, sync, close. A draft then has its folder synced and
 * is renamed, so its name never stands for less than all of it.
 *
 * Interrupted calls are repeated and short ones continued. Direct I/O is dropped for a descriptor
 * once the filesystem refuses it. A failed sync is never repeated: the kernel may have thrown the
 * pages away, and would then report success. */
#include "common/fs/file.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/fs/sys.h"
#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/token.h"

static ckptd_code failure(const file *opened, int number, const char *verb, ckptd_error *error)
{
    return error_errno(error, number, "%s %s/%s", verb, opened->parent->path, opened->name);
}

/* Leaves errno set if the descriptor is -1. */
static void open_with(const folder *parent, const char *name, int flags, file *opened)
{
    opened->parent = parent;
    snprintf(opened->name, sizeof opened->name, "%s", name);
    if ((flags & O_CREAT) == 0) {
        folder_refresh(parent, name);
    }
    SYS_RETRY(opened->fd, sys_openat(parent->fd, name, flags | O_NOFOLLOW, parent->mode & 0666));
}

ckptd_code file_open(const folder *parent, const char *name, file *opened, uint64_t *size_bytes,
                     ckptd_error *error)
{
    /* O_NONBLOCK, so that a FIFO in a file's place cannot hang the reader. */
    open_with(parent, name, O_RDONLY | O_NONBLOCK, opened);
    if (opened->fd < 0 && errno == ELOOP) {
        return error_set(error, CKPTD_ERR_IO, FILE_LINK_REFUSAL, parent->path, name);
    }
    if (opened->fd < 0) {
        return failure(opened, errno, "opening", error);
    }
    struct stat status;
    int result = 0;
    sys_refresh(opened->fd, ""); /* a size that was seen while the file grew outlasts the opening */
    SYS_RETRY(result, sys_statat(opened->fd, "", &status));
    if (result != 0) {
        failure(opened, errno, "opening", error);
        goto close_file;
    }
    if (!S_ISREG(status.st_mode)) {
        error_format(error, CKPTD_ERR_DAMAGED, "%s/%s is not a regular file", parent->path, name);
        goto close_file;
    }
    *size_bytes = (uint64_t)status.st_size;
    opened->preferred_bytes = (size_t)status.st_blksize;
    return CKPTD_OK;

close_file:
    file_close(opened);
    return error_code(error);
}

size_t file_peek(const char *path, void *data, size_t size)
{
    int fd = -1;
    SYS_RETRY(fd, sys_openat(AT_FDCWD, path, O_RDONLY | O_NONBLOCK, 0));
    if (fd < 0) {
        return 0;
    }
    ssize_t got = 0;
    SYS_RETRY(got, sys_pread(fd, data, size, 0));
    sys_close(fd);
    return got > 0 ? (size_t)got : 0;
}

ckptd_code file_read(const file *opened, void *data, size_t size, uint64_t offset,
                     ckptd_error *error)
{
    assert(opened->fd >= 0);
    for (size_t done = 0; done < size;) {
        ssize_t got = 0;
        SYS_RETRY(got,
                  sys_pread(opened->fd, (char *)data + done, size - done, (off_t)(offset + done)));
        if (got < 0) {
            return failure(opened, errno, "reading", error);
        }
        if (got == 0) {
            return error_set(error, CKPTD_ERR_DAMAGED, "%s/%s is cut short", opened->parent->path,
                             opened->name);
        }
        done += (size_t)got;
    }
    return CKPTD_OK;
}

/* Where the filesystem refuses, the descriptor stays as it was. */
static void set_direct(int fd, bool direct)
{
    int result = 0;
    SYS_RETRY(result, sys_set_direct(fd, direct));
}

void file_use_cache(const file *opened)
{
    set_direct(opened->fd, false);
}

void file_bypass_cache(const file *opened)
{
    sys_drop_cache(opened->fd); /* for where direct mode is refused */
    set_direct(opened->fd, true);
}

ckptd_code file_read_uncached(const file *opened, void *data, size_t size, uint64_t offset,
                              ckptd_error *error)
{
    ssize_t got = 0;
    SYS_RETRY(got,
              sys_pread(opened->fd, data, size_round_up(size, file_alignment()), (off_t)offset));
    if (got < 0 && errno != EINVAL) {
        return failure(opened, errno, "reading", error);
    }
    const size_t done = got < 0 ? 0 : (size_t)got;
    if (done >= size) {
        return CKPTD_OK;
    }
    set_direct(opened->fd, false); /* it was refused, or the rest is not aligned */
    return file_read(opened, (char *)data + done, size - done, offset + done, error);
}

ckptd_code file_create(const folder *parent, const char *name, bool direct, file *created,
                       ckptd_error *error)
{
    open_with(parent, name, O_WRONLY | O_CREAT | O_EXCL, created);
    if (created->fd < 0) {
        return failure(created, errno, "creating", error);
    }
    if (direct) {
        set_direct(created->fd, true);
    }
    return CKPTD_OK;
}

ckptd_code file_create_draft(const folder *parent, file *created, ckptd_error *error)
{
    char name[sizeof FILE_DRAFT_PREFIX + TOKEN_LENGTH];
    snprintf(name, sizeof name, FILE_DRAFT_PREFIX "%s", token_make().text);
    return file_create(parent, name, false, created, error);
}

bool file_is_draft(const char *name)
{
    return strncmp(name, FILE_DRAFT_PREFIX, strlen(FILE_DRAFT_PREFIX)) == 0;
}

size_t file_alignment(void)
{
    return size_min(size_max((size_t)sysconf(_SC_PAGESIZE), 4 * KIB), FILE_MAX_ALIGNMENT);
}

ckptd_code file_write(const file *opened, const void *data, size_t size, uint64_t offset,
                      ckptd_error *error)
{
    assert(opened->fd >= 0);
    bool fell_back = false;
    for (size_t done = 0; done < size;) {
        ssize_t put = 0;
        SYS_RETRY(put, sys_pwrite(opened->fd, (const char *)data + done, size - done,
                                  (off_t)(offset + done)));
        if (put < 0 && errno == EINVAL && !fell_back) {
            /* Some filesystems accept direct mode and then refuse its writes. */
            set_direct(opened->fd, false);
            fell_back = true;
        } else if (put <= 0) {
            return failure(opened, put < 0 ? errno : ENOSPC, "writing", error);
        } else {
            done += (size_t)put;
        }
    }
    return CKPTD_OK;
}

void file_reserve(const file *opened, uint64_t size_bytes)
{
    sys_fallocate(opened->fd, (off_t)size_bytes);
}

ckptd_code file_truncate(const file *opened, uint64_t size_bytes, ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_ftruncate(opened->fd, (off_t)size_bytes));
    if (result != 0) {
        return failure(opened, errno, "truncating", error);
    }
    return CKPTD_OK;
}

bool file_is_stale(const struct stat *status)
{
    /* Saves up to this far apart keep a file under a day old. Each refresh has sync tools send it.
     */
    enum { MAX_AGE_S = 12 * 3600 };
    const time_t oldest_s = (time_t)(clock_wall_ms() / 1000) - MAX_AGE_S;
    return status->st_mtim.tv_sec < oldest_s || status->st_atim.tv_sec < oldest_s;
}

void file_touch(const file *opened)
{
    sys_touch(opened->fd);
}

ckptd_code file_close_written(file *opened, ckptd_error *error)
{
    const int result = sys_close(opened->fd);
    opened->fd = -1;
    if (result != 0 && errno != EINTR) {
        return failure(opened, errno, "closing", error);
    }
    return CKPTD_OK;
}

ckptd_code file_sync(const file *opened, ckptd_error *error)
{
    assert(opened->fd >= 0);
    int result = 0;
    SYS_RETRY(result, sys_fsync(opened->fd));
    return result == 0 ? CKPTD_OK : failure(opened, errno, "syncing", error);
}

ckptd_code file_finish(file *opened, ckptd_error *error)
{
    if (file_sync(opened, error) != CKPTD_OK) {
        file_close(opened);
        return error_code(error);
    }
    return file_close_written(opened, error);
}

ckptd_code file_publish(file *draft, const char *name, ckptd_error *error)
{
    assert(file_is_draft(draft->name));
    TRY(file_finish(draft, error));
    TRY(folder_sync(draft->parent, error));
    return folder_rename(draft->parent, draft->name, name, error);
}

ckptd_code file_put(const folder *parent, const char *name, const void *data, size_t size,
                    bool syncs, ckptd_error *error)
{
    file created;
    TRY(file_create(parent, name, false, &created, error));
    if (file_write(&created, data, size, 0, error) != CKPTD_OK) {
        file_close(&created);
        return error_code(error);
    }
    return syncs ? file_finish(&created, error) : file_close_written(&created, error);
}

void file_close(file *opened)
{
    if (opened->fd >= 0) {
        sys_close(opened->fd);
        opened->fd = -1;
    }
}
