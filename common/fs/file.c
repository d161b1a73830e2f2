#include "common/fs/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "common/fs/sys.h"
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
    SYS_RETRY(opened->fd, sys_openat(parent->fd, name, flags | O_NOFOLLOW, parent->mode & 0666));
}

ckptd_code file_open(const folder *parent, const char *name, file *opened, uint64_t *size_bytes,
                     ckptd_error *error)
{
    /* O_NONBLOCK, so that a FIFO in a file's place cannot hang the reader. */
    open_with(parent, name, O_RDONLY | O_NONBLOCK, opened);
    if (opened->fd < 0) {
        return errno == ELOOP ? error_set(error, CKPTD_ERR_IO,
                                          "%s/%s is a symbolic link, and those are not followed "
                                          "inside a checkpoint: copy the folder with `cp -rL`",
                                          parent->path, name)
                              : failure(opened, errno, "opening", error);
    }
    struct stat status;
    int result = 0;
    SYS_RETRY(result, sys_statat(opened->fd, "", &status));
    ckptd_code code = CKPTD_OK;
    if (result != 0) {
        code = failure(opened, errno, "opening", error);
    } else if (!S_ISREG(status.st_mode)) {
        code =
            error_set(error, CKPTD_ERR_DAMAGED, "%s/%s is not a regular file", parent->path, name);
    } else {
        *size_bytes = (uint64_t)status.st_size;
        opened->preferred_bytes = (size_t)status.st_blksize;
        return CKPTD_OK;
    }
    file_close(opened);
    return code;
}

ckptd_code file_read(const file *opened, void *data, size_t size, uint64_t offset,
                     ckptd_error *error)
{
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
    const int flags = fcntl(fd, F_GETFL);
    if (flags >= 0) {
        fcntl(fd, F_SETFL, direct ? flags | O_DIRECT : flags & ~O_DIRECT);
    }
}

void file_bypass_cache(const file *opened)
{
    posix_fadvise(opened->fd, 0, 0, POSIX_FADV_DONTNEED); /* for where direct mode is refused */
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

size_t file_alignment(void)
{
    return size_min(size_max((size_t)sysconf(_SC_PAGESIZE), 4 * KIB), FILE_MAX_ALIGNMENT);
}

ckptd_code file_write(const file *opened, const void *data, size_t size, uint64_t offset,
                      ckptd_error *error)
{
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
    return result == 0 ? CKPTD_OK : failure(opened, errno, "truncating", error);
}

void file_touch(const file *opened)
{
    sys_touch(opened->fd);
}

ckptd_code file_finish(file *opened, ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_fsync(opened->fd));
    if (result != 0) {
        const ckptd_code code = failure(opened, errno, "syncing", error);
        file_close(opened);
        return code;
    }
    result = sys_close(opened->fd);
    opened->fd = -1;
    return result == 0 || errno == EINTR ? CKPTD_OK : failure(opened, errno, "closing", error);
}

ckptd_code file_publish(file *draft, const char *name, ckptd_error *error)
{
    TRY(file_finish(draft, error));
    TRY(folder_sync(draft->parent, error));
    return folder_rename(draft->parent, draft->name, name, error);
}

void file_close(file *opened)
{
    if (opened->fd >= 0) {
        sys_close(opened->fd);
        opened->fd = -1;
    }
}
