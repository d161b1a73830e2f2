/* What a trainer or a monitor asks of the daemon. docs/internals/protocol.md says what each field
 * means.
 *
 * Descriptors are not part of a message: they travel beside it, see channel.h. */
#ifndef CKPTD_PROTO_REQUESTS_H
#define CKPTD_PROTO_REQUESTS_H

#include "common/format/meta.h"
#include "common/util/rlimit.h"
#include "proto/message.h"

typedef enum request_op {
    REQUEST_NONE, /* in a reply: it names no op that this release knows */
    /* A trainer's. */
    REQUEST_OPEN,
    REQUEST_RESERVE,
    REQUEST_SAVE,
    REQUEST_FILE,
    REQUEST_COMMIT,
    REQUEST_AWAIT,
    REQUEST_FILL,
    REQUEST_FLUSH,
    REQUEST_REMOVE,
    REQUEST_REPORT,
    REQUEST_CLOSE,
    /* A monitor's. */
    REQUEST_STATUS,
    REQUEST_METRICS,
    REQUEST_WATCH,
    REQUEST_DRAIN,
    REQUEST_OP_COUNT
} request_op;

/* With two descriptors: the run's directory, and its epoch's lock. */
typedef struct open_request {
    const char *path;
    const char *directory; /* the client's name for the run; "" for none */
    uint64_t epoch;
    token writer;
    uint32_t rank;
    uint32_t ranks;
    uint64_t steps_below;
    bool makes_epoch; /* it is postponed, and the second descriptor only holds the lock's place */
    bool only_files;  /* there is no run, and both descriptors only hold their places */
    bool takes_slot;
    bool has_limits;
    rlimit_set limits;
} open_request;

typedef struct reserve_request {
    uint64_t slot_bytes;
    uint64_t slots;
    bool held;               /* the client has the memory already; the next two are not sent */
    uint64_t resident_bytes; /* what must lie in the slot throughout a save in windows */
    uint64_t room_bytes;     /* what the client's cgroup has left; COUNT_LIMIT if it did not say */
} reserve_request;

typedef struct file_request {
    ckptd_format format;
    const char *path;        /* from its folder: a name, or in a capture a path */
    const char *shown;       /* a lone file's whole path, for messages */
    const char *second_name; /* in the second folder, or NULL */
    const char *key;         /* in a capture; NULL for the default */
    uint64_t number;         /* among this rank's files of the capture, from 0 */
    uint64_t mode;           /* of a lone file that is new */
} file_request;

typedef struct commit_request {
    uint64_t file_count; /* that this rank has staged */
    const char *give_up; /* the reason, or NULL */
} commit_request;

/* A save comes with the slot's descriptor, a file also with its folder's and its second folder's,
 * and a commit with none. A file's metadata is its only side file. */
typedef struct save_request {
    save_meta meta;
    ckptd_codec codec;
    unsigned slot;
    uint64_t table_offset;
    uint64_t table_bytes;
    uint64_t busy_waits;
    bool memory_only;
    uint64_t ring_bytes;     /* 0 unless the save goes in windows */
    uint64_t data_bytes;     /* only with a ring */
    const ckptd_file *files; /* names and sizes: their bytes follow the table in the slot */
    size_t file_count;
    uint64_t timeout_ms; /* for the other ranks */
    file_request file;
    commit_request commit;
} save_request;

typedef struct await_request {
    save_meta meta;
    uint64_t timeout_ms;
} await_request;

typedef struct fill_request {
    uint64_t sequence;
    uint64_t filled_bytes;
    bool give_up;
    const char *reason; /* only with give_up */
} fill_request;

typedef struct remove_request {
    uint64_t sequence;
    uint64_t needs_from;
    uint64_t lineage;
    retention_policy retention;
    const char *label;    /* NULL to remove `step` */
    bool with_checkpoint; /* these three only with a label */
    bool displaced;
    bool releases;
    int64_t step;
} remove_request;

typedef struct report_request {
    uint64_t busy_waits;
    uint64_t saves_skipped;
    const uint64_t *stalls_us;
    size_t stall_count;
    uint64_t accepted_sequence; /* 0 if no save has been accepted */
    int64_t accepted_step;
    uint64_t failure_count; /* if there are any, the next three are of the newest */
    uint64_t failed_sequence;
    int64_t failed_step; /* -1 if it is not known */
    ckptd_error failure;
} report_request;

typedef struct close_request {
    bool crashed;
} close_request;

typedef struct status_request {
    bool history;
} status_request;

typedef struct drain_request {
    bool stop;
} drain_request;

/* flush, metrics and watch have no fields. */
typedef struct request_message {
    request_op op;
    union {
        open_request open;
        reserve_request reserve;
        save_request save; /* also of a file and a commit */
        await_request await;
        fill_request fill;
        remove_request remove;
        report_request report;
        close_request close;
        status_request status;
        drain_request drain;
    };
} request_message;

/* Appends one line, or sets line->failed. */
void request_encode(const request_message *message, buffer *line);

/* Decoding takes two steps, since the op decides who may ask at all. An op that this release does
 * not know is CKPTD_ERR_UNSUPPORTED. */
ckptd_code request_decode_op(const cJSON *json, request_op *op, ckptd_error *error);

/* Reads and checks the fields. What a save, an await or a removal points to lives in `memory`, so
 * it may outlast `json`; the others point into both. A failure leaves the fields that a reply
 * repeats, `held` and the sequence, as far as they could be read, and a save's step, or -1. */
ckptd_code request_decode(const cJSON *json, request_op op, arena *memory, request_message *message,
                          ckptd_error *error);

const char *request_op_name(request_op op);

/* REQUEST_NONE if there is no such op. */
request_op request_op_from_name(const char *name);

#define REQUEST_MAX_FDS 3

/* How many descriptors come with it. */
size_t request_fd_count(request_op op);

#endif
