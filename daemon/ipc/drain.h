/* {"op":"drain"}: the one request whose reply may have to wait. It awaits the jobs that the daemon
 * had when it came, and no later ones. */
#ifndef CKPTD_DAEMON_IPC_DRAIN_H
#define CKPTD_DAEMON_IPC_DRAIN_H

#include "daemon/ipc/client.h"

typedef struct drain_list {
    session_table *sessions;
    TAILQ_HEAD(, drain) waiting;
    /* A stop that was asked for holds even if its client leaves. */
    bool stop_wanted;
    uint64_t stop_after; /* the arrival number of the last job that it awaits */
} drain_list;

void drain_list_init(drain_list *self, session_table *sessions);

/* Has the saves written that are held in memory. On success drain_answer sends the reply. */
ckptd_code drain_begin(drain_list *self, client *asker, bool then_stop, ckptd_error *error);

void drain_observe(drain_list *self, const session_event *event);

/* Answers the drains that are done. Returns true, once, when the daemon is to stop. */
bool drain_answer(drain_list *self);

/* Forgets the client's drain, if it has one. */
void drain_leave(drain_list *self, client *leaving);

#endif
