/* What systemd is told, as sd_notify(3) describes. Without $NOTIFY_SOCKET all of it does nothing.
 * Nothing here blocks: what could not be sent is sent at a later update. */
#ifndef CKPTD_DAEMON_OS_SYSTEMD_NOTIFY_H
#define CKPTD_DAEMON_OS_SYSTEMD_NOTIFY_H

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/util/error.h"

#define SYSTEMD_NOTIFY_STATUS_BYTES 160

typedef struct systemd_notifier {
    int fd; /* -1 if nobody listens */
    struct sockaddr_un name;
    socklen_t name_bytes;
    uint64_t ping_every_ms; /* 0 without a watchdog */
    uint64_t pinged_ms;
    bool told_ready;
    bool told_stopping;
    uint64_t told_progress;
    char told_status[SYSTEMD_NOTIFY_STATUS_BYTES];
} systemd_notifier;

typedef struct server_summary {
    bool stopping;
    size_t run_count;
    size_t unfinished_count; /* of saves and removals */
    uint64_t used_bytes;
    uint64_t budget_bytes;
    uint64_t progress_mark; /* changes when any save moves on */
} server_summary;

/* Whatever the result, systemd_notify_close may follow. */
ckptd_code systemd_notify_open(systemd_notifier *self, ckptd_error *error);

/* Tells what has changed, feeds the watchdog, and asks for more time to stop if saves have moved
 * on. It is for the loop's tick, so that a stuck loop starves the watchdog and a stuck disk does
 * not. */
void systemd_notify_update(systemd_notifier *self, const server_summary *summary);

/* Leaves the reason in `systemctl status`. */
void systemd_notify_failure(const char *message);

void systemd_notify_close(systemd_notifier *self);

#endif
