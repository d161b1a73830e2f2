/* Answers a client's requests: one reply to each, in order. */
#ifndef CKPTD_DAEMON_IPC_HANDLERS_H
#define CKPTD_DAEMON_IPC_HANDLERS_H

#include "daemon/ipc/drain.h"
#include "daemon/ipc/watch.h"
#include "daemon/monitor/daemon_view.h"

/* What requests act on. All of it is borrowed. */
typedef struct handler_services {
    session_table *sessions;
    recorder *recorded;
    watch_stream *watchers;
    drain_list *drains;
    const daemon_view *view;
    /* Those of a self-started daemon, which has them from a job; else NULL. */
    const rlimit_set *inherited_limits;
    /* Makes the daemon finish its saves and stop. */
    void (*stop)(void *context, const char *reason);
    void *stop_context;
} handler_services;

void handlers_dispatch(const handler_services *services, client *from, const char *line,
                       size_t length);

#endif
