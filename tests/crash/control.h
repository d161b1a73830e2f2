/* What the processes of a crash test share: the fault to inject, the trace of storage calls, and
 * the record of what the trainer was promised. It is one mapping, outside the storage under test.
 */
#ifndef CKPTD_TESTS_CRASH_CONTROL_H
#define CKPTD_TESTS_CRASH_CONTROL_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define CONTROL_VARIABLE "FAULTS_CONTROL"

enum { MAX_STEPS = 2048, MAX_EVENTS = 2048, MAX_NODES = 512, MAX_DAEMONS = 256, NO_NODE = -1 };

typedef enum side { SIDE_NONE, SIDE_DAEMON, SIDE_CLIENT, SIDE_COUNT } side;

/* The classes of call that a fault can aim at. */
enum {
    CALL_OTHER = 1,
    CALL_GROWS = 2, /* may need space */
    CALL_SYNC = 4,
    CALL_STORAGE = CALL_OTHER | CALL_GROWS | CALL_SYNC,
    CALL_MEMORY = 8
};

typedef enum effect {
    EFFECT_FAIL,
    EFFECT_KILL,
    EFFECT_KILL_BOTH, /* the trainer too */
    EFFECT_HANG,      /* calls in a folder named "hung", until the fault is healed */
    EFFECT_STUTTER    /* every call is interrupted once, and moves only some of its bytes */
} effect;

typedef struct fault {
    const char *name; /* for the driver only */
    unsigned calls;
    effect does;
    int number; /* errno */
    bool for_good;
    uint64_t at; /* the first call to be hit, from 1 */
} fault;

typedef enum checksum { CHECKSUM_NONE, CHECKSUM_TRAILER, CHECKSUM_CHUNK, CHECKSUM_SIDE } checksum;

typedef enum event_kind {
    EVENT_FILE,
    EVENT_FOLDER,
    EVENT_SHARE, /* a hard link: a node of its own, with the bytes of another */
    EVENT_LINK,
    EVENT_RENAME,
    EVENT_UNLINK,
    EVENT_WRITE,
    EVENT_RESIZE,
    EVENT_SYNC
} event_kind;

/* One call that changed the storage. Files, folders and links are nodes; node 0 is the top. */
typedef struct event {
    event_kind kind;
    side by;
    int node;
    int folder; /* where the node is made, goes, or is unlinked */
    int from;   /* the folder that a rename leaves */
    int origin; /* the node that a hard link shares */
    char name[64];
    size_t offset;
    size_t size_bytes;
    size_t data_at; /* in trace.data: what was written, or a link's target */
} event;

typedef struct trace {
    uint32_t count;
    int node_count;
    size_t data_bytes;
    ino_t inodes[MAX_NODES];
    event events[MAX_EVENTS];
    char data[1 << 20];
} trace;

/* When each thing happened to a step: 0 for never, else one more than the trace's length then. */
typedef struct promise {
    uint32_t tried;
    uint32_t staged;    /* kept only where the daemon outlives the trainer */
    uint32_t announced; /* by the daemon; it counts once the trainer has heard */
    uint32_t durable;
    uint32_t failed;
    uint32_t removal_asked;
    uint32_t removed;
    unsigned flags; /* of job_save */
} promise;

typedef struct record {
    promise steps[MAX_STEPS];
} record;

enum { MAX_WRAPPERS = 64 };

typedef struct wrapper_record {
    char name[64]; /* of the function that it replaces; empty past the last */
    atomic_bool has_fired;
} wrapper_record;

typedef struct control {
    pthread_mutex_t mutex; /* puts traced calls in one order */
    fault planned;
    _Atomic side armed;
    _Atomic uint64_t calls;
    _Atomic uint64_t hits;
    _Atomic bool tracing;
    _Atomic bool stop_asked;
    _Atomic pid_t trainer;
    _Atomic pid_t daemons[MAX_DAEMONS];
    bool real_time; /* otherwise recovery's waits for a dead writer take no time */
    checksum ignored;
    _Atomic uint64_t saves;
    uint64_t saves_in_memory;
    uint64_t saves_windowed;
    char complaint[4096];
    wrapper_record wrappers[SIDE_COUNT][MAX_WRAPPERS];
    record promised;
    trace log;
} control;

extern control *shared;
extern side own_side;

/* Creates the file if need be, and exits on failure. */
void control_map(const char *path);

void control_lock(void);
void control_unlock(void);

/* The value for a field of a promise. */
uint32_t control_now(void);

/* Forgets what happened after the first `count` events. */
void record_rewind(record *promised, uint32_t count);

/* Keeps the first complaint, for the driver to print. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define EXPECT(condition, ...)     \
    do {                           \
        if (!(condition)) {        \
            complain(__VA_ARGS__); \
            return false;          \
        }                          \
    } while (0)

/* For a call that has complained already. */
#define PASS(call)        \
    do {                  \
        if (!(call)) {    \
            return false; \
        }                 \
    } while (0)

uint64_t random_next(uint64_t *seed);

#endif
