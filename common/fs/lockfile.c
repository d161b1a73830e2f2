#include "common/fs/lockfile.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/fs/sys.h"
#include "common/util/forkguard.h"
#include "common/util/text.h"

/* A signature is "<pid> <host>\n", padded with spaces so that it covers any earlier one. */
enum { SIGNATURE_BYTES = 128 };

static lock_owner this_process(void)
{
    lock_owner self = {.pid = (uint64_t)getpid()};
    gethostname(self.host, sizeof self.host - 1);
    return self;
}

static void sign(int fd)
{
    const lock_owner self = this_process();
    char text[SIGNATURE_BYTES + 1];
    snprintf(text, sizeof text, "%-10u %-116s\n", (unsigned)self.pid, self.host);
    sys_pwrite(fd, text, SIGNATURE_BYTES, 0); /* on a full disk, the owner stays unknown */
}

static lock_owner read_signature(int fd)
{
    lock_owner owner = {0};
    char text[SIGNATURE_BYTES + 1] = {0};
    const char *rest =
        sys_pread(fd, text, SIGNATURE_BYTES, 0) > 0 ? text_parse_count(text, &owner.pid) : NULL;
    if (rest != NULL) {
        rest += strspn(rest, " ");
        snprintf(owner.host, sizeof owner.host, "%.*s", (int)strcspn(rest, " \n"), rest);
    }
    return owner;
}

/* NFS gives an exclusive lock only on a descriptor that is open for writing. */
static int open_guarded(const folder *parent, const char *name, int flags)
{
    int fd = -1;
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
        *owner = read_signature(*fd);
        forkguard_close(fd);
        return error_set(error, CKPTD_ERR_LOCKED, "%s/%s is locked", parent->path, name);
    }
    sign(*fd);
    return CKPTD_OK;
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
        if (errno != ENOENT) {
            return error_errno(error, errno, "opening %s/%s", parent->path, name);
        }
        return CKPTD_OK;
    }
    *owner = read_signature(fd);
    *state = try_lock(fd);
    if (*state == LOCK_FREE && strcmp(owner->host, this_process().host) != 0) {
        *state = LOCK_UNSURE;
    }
    forkguard_close(&fd);
    return CKPTD_OK;
}
