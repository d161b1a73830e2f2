/* Lines and descriptors over a Unix stream socket. Nothing here blocks. */
#ifndef CKPTD_PROTO_CHANNEL_H
#define CKPTD_PROTO_CHANNEL_H

#include <sys/types.h>

#include "common/util/buffer.h"

/* The most descriptors that may arrive before a message claims them. */
#define CHANNEL_MAX_FDS 8

/* What has arrived and has not been taken. Zeroed, with max_line_bytes set, it is empty. */
typedef struct inbox {
    size_t max_line_bytes;
    bool ignores_fds; /* the kernel drops any that are sent */
    buffer bytes;
    size_t taken_bytes;
    int fds[CHANNEL_MAX_FDS];
    size_t fd_count;
    bool ended; /* the peer will send no more */
} inbox;

/* Reads once. Call it only when inbox_next_line has nothing. A line past the limit is
 * CKPTD_ERR_LIMIT; after any failure the stream cannot go on. *idle tells that nothing was there.
 */
ckptd_code inbox_receive(inbox *in, int socket_fd, bool *idle, ckptd_error *error);

/* The next line that is not blank, valid until inbox_receive. The last one needs no newline. */
bool inbox_next_line(inbox *in, const char **line, size_t *length);

/* The oldest descriptor, which the caller then owns and closes with forkguard_close; or -1. */
int inbox_take_fd(inbox *in);

/* Closes the descriptors, and leaves it empty. */
void inbox_clear(inbox *in);

/* Sends as much as the socket takes, with `fds` if that is anything. Returns the bytes sent, or -1
 * with errno set. */
ssize_t channel_send(int socket_fd, const void *data, size_t size, const int *fds, size_t fd_count);

#endif
