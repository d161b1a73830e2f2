/* What is known of one rank's saves into one directory. It outlasts the session by an hour, and the
 * next job on that directory carries it on. */
#ifndef CKPTD_DAEMON_MONITOR_RUN_STATS_H
#define CKPTD_DAEMON_MONITOR_RUN_STATS_H

#include <sys/types.h>

#include "common/format/names.h"
#include "common/util/buffer.h"
#include "proto/message.h"

#define RUN_STATS_HISTORY 16
#define RUN_STATS_MAX_ENDED 64
#define RUN_STATS_KEPT_MS 3600000

typedef enum run_stats_ending {
    RUN_STATS_OPEN,
    RUN_STATS_CLOSED,
    RUN_STATS_DIED,
    RUN_STATS_STOPPED /* the daemon is, and the trainer goes on */
} run_stats_ending;

/* Where a save stands among the record's. Outcomes come out of order, since the trainer reports
 * some and the daemon finds others. */
typedef struct run_stats_position {
    uint64_t generation; /* counts the sessions that have held the record, from 1 */
    uint64_t sequence;
} run_stats_position;

typedef struct run_stats_outcome {
    int64_t step; /* -1 if it is not known */
    ckptd_code code;
    uint64_t time_ms; /* monotonic, as all here are */
    uint64_t duration_ms;
    uint64_t raw_bytes;
    uint64_t stored_bytes;
    uint64_t new_bytes;
    entry_name file; /* empty, unless it is a lone file that became durable */
} run_stats_outcome;

typedef struct run_stats_error {
    ckptd_error cause;
    int64_t step; /* -1 for a removal */
    uint64_t time_ms;
    bool from_client;
} run_stats_error;

typedef struct run_stats {
    char key[MESSAGE_RUN_KEY_BYTES];
    uint32_t rank;
    unsigned twin; /* from 1; tells apart directories that have the same path */

    /* Of the latest session. */
    const struct session *live; /* NULL once it has ended */
    uint64_t generation;
    uint32_t ranks;
    bool only_files;
    uint64_t epoch;
    pid_t pid;
    run_stats_ending ending; /* RUN_STATS_OPEN while any session holds the record */
    run_stats_ending ending_of_latest;
    uint64_t opened_ms;
    uint64_t ended_ms;

    int64_t last_accepted_step; /* -1 for none */
    int64_t last_staged_step;
    run_stats_outcome last_durable;
    uint64_t unsaved_since_ms;
    run_stats_position durable_at;
    run_stats_position failed_at;
    run_stats_error last_error;
    run_stats_outcome history[RUN_STATS_HISTORY]; /* a ring */
    uint64_t outcome_count;

    uint64_t saves_durable;
    uint64_t saves_failed;
    uint64_t saves_skipped;
    uint64_t busy_waits;
    uint64_t written_bytes; /* by saves that are over */
    uint64_t stall_count;
    uint64_t last_stall_us;
    uint64_t total_stall_us;

    char *label; /* the path as a Prometheus label's value */
    char path[];
} run_stats;

/* The ended ones among them are in the order of their ends. Zeroed, it is empty. */
typedef ARRAY(run_stats *) run_stats_list;

/* The record of that directory and rank, for a new session; NULL if memory ran out. */
run_stats *run_stats_open(run_stats_list *all, const char *key, const char *path, uint32_t rank,
                          uint32_t ranks);

/* It may free other records that have ended. */
void run_stats_end(run_stats_list *all, run_stats *self, run_stats_ending how);

void run_stats_expire(run_stats_list *all);
void run_stats_free_all(run_stats_list *all);

void run_stats_add_outcome(run_stats *self, run_stats_position at,
                           const run_stats_outcome *outcome);

bool run_stats_is_failing(const run_stats *self);

/* Whether it has work that no checkpoint holds, since unsaved_since_ms. */
bool run_stats_is_exposed(const run_stats *self);

/* NULL for RUN_STATS_OPEN. */
const char *run_stats_ending_name(run_stats_ending how);

#endif
