/* The stream of events that {"op":"watch"} asks for. Nothing here closes a connection on the spot.
 */
#ifndef CKPTD_DAEMON_IPC_WATCH_H
#define CKPTD_DAEMON_IPC_WATCH_H

#include "daemon/ipc/client.h"

/* With the two pointers set, it has no watchers. */
typedef struct watch_stream {
    const client_list *clients;
    const session_table *sessions;
    size_t watcher_count;
    uint64_t dropped_count; /* of watchers that read too slowly */
} watch_stream;

/* For a monitor, which may be a watcher already. */
void watch_subscribe(watch_stream *self, client *monitor);

/* Ends the stream of a watcher. Any other client is fine. */
void watch_leave(watch_stream *self, client *leaving);

void watch_observe(watch_stream *self, const session_event *event);

/* A save failed that never became a job. `step` is -1 if it is not known. */
void watch_publish_failure(watch_stream *self, const session *source, int64_t step,
                           const ckptd_error *cause, bool from_client);

/* The daemon has begun to drain. */
void watch_publish_stopping(watch_stream *self);

#endif
