#include "proto/channel.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/fs/sys.h"
#include "common/util/forkguard.h"
#include "common/util/text.h"

typedef union fd_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(CHANNEL_MAX_FDS * sizeof(int))];
} fd_space;

/* Returns false if any had to be dropped. */
static bool keep_fds(inbox *in, struct msghdr *message)
{
    bool kept = (message->msg_flags & MSG_CTRUNC) == 0;
    for (struct cmsghdr *control = CMSG_FIRSTHDR(message); control != NULL;
         control = CMSG_NXTHDR(message, control)) {
        if (control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS) {
            continue;
        }
        for (size_t at = 0; CMSG_LEN(at) < control->cmsg_len; at += sizeof(int)) {
            int fd = -1;
            memcpy(&fd, CMSG_DATA(control) + at, sizeof fd);
            forkguard_begin();
            fd = forkguard_end(fd);
            if (fd >= 0 && in->fd_count < CHANNEL_MAX_FDS) {
                in->fds[in->fd_count++] = fd;
            } else {
                forkguard_close(&fd);
                kept = false;
            }
        }
    }
    return kept;
}

/* No message takes a socket. If the sender's own were kept, its death would never be noticed. */
static bool holds_socket(const inbox *in, size_t first)
{
    for (size_t i = first; i < in->fd_count; i++) {
        int type = 0;
        socklen_t size = sizeof type;
        if (getsockopt(in->fds[i], SOL_SOCKET, SO_TYPE, &type, &size) == 0) {
            return true;
        }
    }
    return false;
}

ckptd_code inbox_receive(inbox *in, int socket_fd, bool *idle, ckptd_error *error)
{
    buffer_consume(&in->bytes, in->taken_bytes);
    in->taken_bytes = 0;
    if (in->bytes.size == 0) {
        buffer_free(&in->bytes); /* an idle connection costs no memory */
    }

    char bytes[16384];
    fd_space space;
    struct iovec vector = {bytes, sizeof bytes};
    struct msghdr message = {
        .msg_iov = &vector, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space};
    if (in->ignores_fds) {
        message.msg_control = NULL;
        message.msg_controllen = 0;
    }
    ssize_t size = 0;
    SYS_RETRY(size, recvmsg(socket_fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
    *idle = size < 0 && errno == EAGAIN;
    if (size <= 0) {
        in->ended = !*idle;
        return CKPTD_OK;
    }
    const size_t older_fds = in->fd_count;
    if (!in->ignores_fds && !keep_fds(in, &message)) {
        return error_set(error, CKPTD_ERR_LIMIT,
                         "descriptors were lost: over %d came that no message claims, or the "
                         "receiver may open no more",
                         CHANNEL_MAX_FDS);
    }
    if (holds_socket(in, older_fds)) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "a socket's descriptor came with a message");
    }
    const char *end = memchr(bytes, '\n', (size_t)size);
    if (in->bytes.size + (size_t)(end == NULL ? size : end - bytes) > in->max_line_bytes) {
        return error_set(error, CKPTD_ERR_LIMIT, "a message is longer than %s",
                         text_size(in->max_line_bytes).text);
    }
    buffer_append(&in->bytes, bytes, (size_t)size);
    return in->bytes.failed ? error_no_memory(error) : CKPTD_OK;
}

bool inbox_next_line(inbox *in, const char **line, size_t *length)
{
    while (in->taken_bytes < in->bytes.size) {
        const char *start = in->bytes.data + in->taken_bytes;
        const size_t available = in->bytes.size - in->taken_bytes;
        const char *end = memchr(start, '\n', available);
        if (end == NULL && !in->ended) {
            return false;
        }
        *line = start;
        *length = end == NULL ? available : (size_t)(end - start);
        in->taken_bytes += *length + (end != NULL);
        if (strspn(start, " \t\r") < *length) {
            return true;
        }
    }
    return false;
}

int inbox_take_fd(inbox *in)
{
    if (in->fd_count == 0) {
        return -1;
    }
    const int fd = in->fds[0];
    memmove(in->fds, in->fds + 1, --in->fd_count * sizeof fd);
    return fd;
}

void inbox_clear(inbox *in)
{
    while (in->fd_count > 0) {
        forkguard_close(&in->fds[--in->fd_count]);
    }
    buffer_free(&in->bytes);
    *in = (inbox){.max_line_bytes = in->max_line_bytes};
}

ssize_t channel_send(int socket_fd, const void *data, size_t size, const int *fds, size_t fd_count)
{
    assert(fd_count <= CHANNEL_MAX_FDS);
    fd_space space = {0};
    struct iovec vector = {(void *)data, size};
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    if (fd_count > 0) {
        message.msg_control = &space;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
        space.header.cmsg_level = SOL_SOCKET;
        space.header.cmsg_type = SCM_RIGHTS;
        space.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        memcpy(space.bytes + CMSG_LEN(0), fds, fd_count * sizeof(int));
    }
    ssize_t sent = 0;
    SYS_RETRY(sent, sendmsg(socket_fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
    return sent < 0 && errno == EAGAIN ? 0 : sent;
}
