/* What the daemon says unasked: to a trainer about its saves, and to a watcher about all runs.
 * docs/internals/protocol.md describes the first kind, and docs/reference/monitoring.md the second.
 */
#ifndef CKPTD_PROTO_EVENTS_H
#define CKPTD_PROTO_EVENTS_H

#include "proto/message.h"

typedef enum event_kind {
    EVENT_UNKNOWN, /* to this release; it is to be ignored */
    EVENT_PROGRESS,
    EVENT_ROOM,
    EVENT_RELEASED,
    EVENT_DURABLE,
    EVENT_SUPERSEDED,
    EVENT_REMOVED,
    EVENT_FAILED,
    EVENT_WARNING,
    EVENT_PRUNED,
    EVENT_KIND_COUNT
} event_kind;

typedef struct progress_event {
    uint64_t done_bytes;
    uint64_t total_bytes;
} progress_event;

typedef struct room_event {
    uint64_t consumed_bytes;
} room_event;

typedef struct durable_event {
    int64_t step;
    const char *checkpoint; /* its folder's name */
    uint64_t raw_bytes;
    uint64_t stored_bytes;
    uint64_t nan_tensors;
    bool prunes; /* EVENT_PRUNED follows, before any other outcome */
} durable_event;

typedef struct failed_event {
    int64_t step;   /* -1 for a removal */
    bool cancelled; /* a removal, because an earlier save failed */
    ckptd_error error;
} failed_event;

typedef struct warning_event {
    const char *message;
} warning_event;

/* For a trainer. released, superseded and removed have only the sequence. */
typedef struct event_message {
    event_kind kind;
    uint64_t sequence; /* of the save or removal; 0 for a warning and for pruned */
    union {
        progress_event progress;
        room_event room;
        durable_event durable;
        failed_event failed;
        warning_event warning;
    };
} event_message;

/* Whether a message from the daemon is an event. Else it is a reply. */
bool message_is_event(const cJSON *json);

/* Appends one line, or sets line->failed. */
void event_encode(const event_message *message, buffer *line);

/* The result points into `json`. */
ckptd_code event_decode(const cJSON *json, event_message *message, ckptd_error *error);

/* The head of an event for a watcher. The rest of it is a document. */
typedef struct watch_event_head {
    const char *name;
    uint64_t time_ms; /* since 1970 */
    const char
        *path; /* of the run; NULL if it is about the daemon, and then without the next two */
    uint32_t rank;
    uint64_t epoch;
} watch_event_head;

/* The caller adds the event's own fields, and ends it with json_end. */
json_out watch_event_build(const watch_event_head *head);

#endif
