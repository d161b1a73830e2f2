#include "common/fs/lockfile.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/fs/file.h"
#include "common/fs/sys.h"
#include "common/util/forkguard.h"
#include "common/util/text.h"

/* A signature is "<pid> <host> <device>\n", padded with spaces so that it covers any earlier one.
 */
enum { SIGNATURE_BYTES = 128, PID_BYTES = 11 };

typedef struct signature {
    char text[SIGNATURE_BYTES + 1];
} signature;

/* Two mounts of one folder have two device numbers, and may have two sets of locks. */
static ckptd_code make_signature(const folder *parent, signature *own, ckptd_error *error)
{
    struct stat status;
    TRY(folder_stat(parent, "", &status, error));
    char host[HOST_NAME_MAX + 1] = "";
    char mount[SIGNATURE_BYTES - PID_BYTES];
    gethostname(host, sizeof host - 1);
    snprintf(mount, sizeof mount, "%s %ju", host, (uintmax_t)status.st_dev);
    snprintf(own->text, sizeof own->text, "%-10u %-116s\n", (unsigned)getpid(), mount);
    return CKPTD_OK;
}

/* A file that a crash has left without a whole signature has no owner. */
static ckptd_code read_owner(const folder *parent, const char *name, int fd, lock_owner *owner,
                             ckptd_error *error)
{
    *owner = (lock_owner){0};
    signature own;
    signature found = {""};
    TRY(make_signature(parent, &own, error));
    file opened = {.fd = fd, .parent = parent};
    snprintf(opened.name, sizeof opened.name, "%s", name);
    sys_refresh(fd, "");
    const ckptd_code code = file_read(&opened, found.text, SIGNATURE_BYTES, 0, error);
    if (code != CKPTD_ERR_DAMAGED) {
        TRY(code);
    }
    if (strlen(found.text) == SIGNATURE_BYTES &&
        text_parse_count(found.text, &owner->pid) != NULL) {
        const char *mount = found.text + PID_BYTES;
        snprintf(owner->host, sizeof owner->host, "%.*s", (int)strcspn(mount, " \n"), mount);
        owner->is_elsewhere = strcmp(mount, own.text + PID_BYTES) != 0;
    }
    return CKPTD_OK;
}

/* NFS gives an exclusive lock only on a descriptor that is open for writing. */
static int open_guarded(const folder *parent, const char *name, int flags)
{
    int fd = -1;
    folder_refresh(parent, name);
    forkguard_begin();
    SYS_RETRY(fd, sys_openat(parent->fd, name, flags | O_RDWR | O_NOFOLLOW, parent->mode & 0666));
    return forkguard_end(fd);
}

static lock_state try_lock(int fd)
{
    int result = 0;
    SYS_RETRY(result, sys_flock(fd, LOCK_EX | LOCK_NB));
    if (result == 0) {
        return LOCK_FREE;
    }
    return errno == EWOULDBLOCK ? LOCK_HELD : LOCK_UNSURE;
}

ckptd_code lockfile_take(const folder *parent, const char *name, int *fd, lock_owner *owner,
                         ckptd_error *error)
{
    *fd = open_guarded(parent, name, O_CREAT);
    if (*fd < 0) {
        return error_errno(error, errno, "cannot write in %s: creating %s", parent->path, name);
    }
    if (try_lock(*fd) == LOCK_HELD) {
        read_owner(parent, name, *fd, owner, error);
        forkguard_close(fd);
        return error_set(error, CKPTD_ERR_LOCKED, "%s/%s is locked", parent->path, name);
    }
    signature own;
    if (make_signature(parent, &own, error) == CKPTD_OK) {
        sys_pwrite(*fd, own.text, SIGNATURE_BYTES, 0); /* on a full disk, the owner stays unknown */
    }
    return CKPTD_OK;
}

ckptd_code lockfile_create(const folder *parent, const char *name, ckptd_error *error)
{
    signature own;
    TRY(make_signature(parent, &own, error));
    return file_put(parent, name, own.text, SIGNATURE_BYTES, false, error);
}

ckptd_code lockfile_share(const folder *parent, const char *name, int *fd, ckptd_error *error)
{
    if (*fd < 0 && (*fd = open_guarded(parent, name, 0)) < 0) {
        return error_errno(error, errno, "opening %s/%s", parent->path, name);
    }
    int result = 0;
    SYS_RETRY(result, sys_flock(*fd, LOCK_SH | LOCK_NB));
    return CKPTD_OK;
}

void lockfile_release(int fd)
{
    sys_flock(fd, LOCK_UN);
}

ckptd_code lockfile_probe(const folder *parent, const char *name, lock_state *state,
                          lock_owner *owner, ckptd_error *error)
{
    int fd = open_guarded(parent, name, 0);
    if (fd < 0) {
        *state = LOCK_ABSENT;
        if (errno != ENOENT && errno != ESTALE) {
            return error_errno(error, errno, "opening %s/%s", parent->path, name);
        }
        return CKPTD_OK;
    }
    const ckptd_code code = read_owner(parent, name, fd, owner, error);
    *state = code == CKPTD_OK ? try_lock(fd) : LOCK_ABSENT;
    if (*state == LOCK_FREE && owner->is_elsewhere) {
        *state = LOCK_UNSURE;
    }
    forkguard_close(&fd);
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}
