#include "client/cli/checkpoint/input_file.h"

#include <errno.h>
#include <fcntl.h>

#include "client/cli/ui/alloc.h"
#include "common/fs/sys.h"
#include "common/util/text.h"

/* Does not follow a link. */
static bool stat_entry(int folder_fd, const char *path, struct stat *status)
{
    int result = 0;
    SYS_RETRY(result, sys_statat(folder_fd, path, status));
    return result == 0;
}

bool input_file_exists(const char *path)
{
    struct stat status;
    return stat_entry(AT_FDCWD, path, &status);
}

static ckptd_code explain_open_failure(const char *path, int number, ckptd_error *error)
{
    error_format_errno(error, number, "opening %s", path);
    struct stat status;
    if (number == ENOENT && stat_entry(AT_FDCWD, path, &status) && S_ISLNK(status.st_mode)) {
        error_format_suffix(error, " (it is a link that leads nowhere; copy a folder of the "
                                   "Hugging Face cache with `cp -rL`)");
    }
    return error_code(error);
}

ckptd_code input_file_open(const char *path, input_file *opened, ckptd_error *error)
{
    *opened = (input_file){.path = path};
    /* O_NONBLOCK, so that a FIFO cannot hang it. */
    SYS_RETRY(opened->fd, sys_openat(AT_FDCWD, path, O_RDONLY | O_NONBLOCK, 0));
    struct stat status;
    if (opened->fd < 0 || !stat_entry(opened->fd, "", &status)) {
        const int number = errno;
        input_file_close(opened);
        return explain_open_failure(path, number, error);
    }
    if (!S_ISREG(status.st_mode)) {
        input_file_close(opened);
        return error_set(error, CKPTD_ERR_INVALID, "%s is not a regular file", path);
    }
    opened->size_bytes = (uint64_t)status.st_size;
    opened->modified = status.st_mtim;
    return CKPTD_OK;
}

ckptd_code input_file_read(const input_file *opened, void *data, uint64_t size_bytes,
                           uint64_t offset, ckptd_error *error)
{
    uint64_t done = 0;
    ssize_t got = 1;
    while (done < size_bytes && got > 0) {
        SYS_RETRY(got, sys_pread(opened->fd, (char *)data + done, size_bytes - done,
                                 (off_t)(offset + done)));
        done += got > 0 ? (uint64_t)got : 0;
    }
    struct stat now;
    if (got < 0 || !stat_entry(opened->fd, "", &now)) {
        return error_errno(error, errno, "reading %s", opened->path);
    }
    if (done < size_bytes || (uint64_t)now.st_size != opened->size_bytes ||
        now.st_mtim.tv_sec != opened->modified.tv_sec ||
        now.st_mtim.tv_nsec != opened->modified.tv_nsec) {
        return error_set(error, CKPTD_ERR_IO,
                         "%s changed while it was being read; try again once nothing writes it",
                         opened->path);
    }
    return CKPTD_OK;
}

void input_file_close(input_file *opened)
{
    if (opened->fd >= 0) {
        sys_close(opened->fd);
        opened->fd = -1;
    }
}

ckptd_code input_file_load(const char *path, uint64_t max_bytes, arena *memory, const char **data,
                           uint64_t *size_bytes, ckptd_error *error)
{
    input_file opened;
    TRY(input_file_open(path, &opened, error));
    ckptd_code code = CKPTD_OK;
    if (opened.size_bytes > max_bytes) {
        code = error_set(error, CKPTD_ERR_LIMIT, "%s takes %s, and the limit for it is %s", path,
                         text_size(opened.size_bytes).text, text_size(max_bytes).text);
    } else {
        char *bytes = alloc_check(arena_alloc(memory, opened.size_bytes + 1));
        code = input_file_read(&opened, bytes, opened.size_bytes, 0, error);
        *data = bytes;
        *size_bytes = opened.size_bytes;
    }
    input_file_close(&opened);
    return code;
}
