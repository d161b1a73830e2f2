/* The daemon's one answer to each request. docs/internals/protocol.md says what each field means.
 */
#ifndef CKPTD_PROTO_REPLIES_H
#define CKPTD_PROTO_REPLIES_H

#include "proto/requests.h"

#define DAEMON_KIND_SERVICE "service"
#define DAEMON_KIND_FOREGROUND "foreground"
#define DAEMON_KIND_SELF_STARTED "self-started"

/* Which daemon answers. */
typedef struct daemon_identity {
    const char *version;
    uint64_t protocol;
    uint64_t pid;
    const char *kind; /* a DAEMON_KIND_ */
} daemon_identity;

typedef struct open_reply {
    /* On success. */
    daemon_identity daemon;
    bool has_slot; /* a dead trainer's, whose descriptor comes with the reply */
    int64_t step;  /* this and the next two are of the save that it holds */
    uint64_t table_offset;
    uint64_t table_bytes;
    /* On failure. */
    bool limited;  /* the daemon has a lower hard limit than the client */
    bool draining; /* and makes way for one that the client starts */
} open_reply;

typedef struct reserve_reply {
    bool held;           /* as in the request */
    uint64_t slot_bytes; /* this and the next only on success */
    uint64_t slots;
} reserve_reply;

/* The rest of it is a document, which docs/reference/monitoring.md describes. */
typedef struct status_reply {
    daemon_identity daemon;
} status_reply;

typedef struct metrics_reply {
    const char *text;
} metrics_reply;

typedef struct watch_reply {
    daemon_identity daemon;
    bool draining;
} watch_reply;

typedef struct drain_failure {
    const char *path;
    uint32_t rank;
    int64_t step;
    ckptd_error error;
} drain_failure;

typedef struct drain_reply {
    const drain_failure *failed; /* the first few of saves_failed */
    size_t failed_count;
    uint64_t saves_durable;
    uint64_t saves_failed;
    bool stopping;
} drain_reply;

/* The replies to fill, flush, report and close have no fields. */
typedef struct reply_message {
    request_op op;     /* REQUEST_NONE for a failure that belongs to no request */
    ckptd_error error; /* its code is CKPTD_OK on success */
    bool unread;       /* refused before its fields were read, so it repeats none of them */
    union {
        uint64_t sequence; /* to save, await and remove, on failure too */
        open_reply open;
        reserve_reply reserve;
        status_reply status;
        metrics_reply metrics;
        watch_reply watch;
        drain_reply drain;
    };
} reply_message;

/* Appends one line, or sets line->failed. */
void reply_encode(const reply_message *message, buffer *line);

/* The same as a tree, to which a status adds its document before json_end. */
json_out reply_build(const reply_message *message);

/* For a message that is no event. It fails only if the reply is malformed: the daemon's own failure
 * goes to message->error. The result points into `json`, and a drain's also into `memory`, which
 * may be NULL if no drain was asked for. */
ckptd_code reply_decode(const cJSON *json, arena *memory, reply_message *message,
                        ckptd_error *error);

#endif
