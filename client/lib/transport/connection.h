/* The connection to the daemon. Its thread connects whenever there is something to send, so a lost
 * daemon is replaced and given every unsettled save again. All but start and finish need the
 * handle's mutex. */
#ifndef CKPTD_LIB_TRANSPORT_CONNECTION_H
#define CKPTD_LIB_TRANSPORT_CONNECTION_H

#include <pthread.h>

#include "client/lib/slots/reservation.h"
#include "client/lib/transport/launcher.h"
#include "proto/channel.h"

/* What lasts for one connection. */
typedef struct conversation {
    int fd; /* -1 while there is none */
    inbox input;
    buffer output; /* what is left of one message */
    int output_fds[2];
    size_t output_fd_count;
    uint64_t output_sequence; /* of the save that it is, or 0 */
    bool mute;                /* no more can be sent, though the daemon may have more to say */
    bool open_sent;
    bool open_answered;
    bool self_started;
    bool close_sent;
    bool takes_reports;
    bool report_unanswered;
    uint64_t request;    /* the number of the grant's request that awaits its answer, or 0 */
    need asked;          /* what that was */
    need told;           /* the slots that the daemon counts for us */
    bool is_limited;     /* the daemon turned this job away, for having lower limits than it */
    bool is_draining;    /* and is making way for one that this job starts */
    ckptd_error refusal; /* why the daemon will not go on */
} conversation;

typedef struct connection_state {
    pthread_t thread;
    bool started;
    int wake_fd;
    launcher daemon;
    conversation talk;

    bool connect_wanted;
    bool goodbye_wanted;
    bool ever_answered;
    uint64_t failures; /* attempts that came to nothing, ever */
    unsigned failures_in_a_row;
    unsigned limited_in_a_row;
    uint64_t retry_at_ms;
    ckptd_error problem; /* of the last attempt, if it failed */
} connection_state;

/* The launcher must be set up. */
ckptd_code connection_start(ckptd *handle, ckptd_error *error);
/* Closes all, once the thread has ended. */
void connection_finish(ckptd *handle);

/* There may be something new to send, or the handle is stopping. */
void connection_wake(ckptd *handle);

/* Whether it would start another daemon in place of one with lower limits than this process's. */
bool connection_minds_limits(const ckptd *handle);

/* Fails if this handle has never had a daemon and cannot get one now. It does not need the daemon
 * to answer, but gives it up to patience_ms to refuse. */
ckptd_code connection_ensure(ckptd *handle, uint64_t patience_ms, ckptd_error *error);

/* Lets the daemon tidy up and release the run, waiting a bounded time. */
void connection_say_goodbye(ckptd *handle, const ckptd_hooks *hooks);

/* Appends where the daemon's log is, if that is known. */
void connection_point_to_log(const ckptd *handle, ckptd_error *error);

/* Appends what is known of the daemon to an error. */
void connection_explain(const ckptd *handle, ckptd_error *error);

#endif
