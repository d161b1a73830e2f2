/* All that the daemon does to one run's directory. Every call but the first may block for as long
 * as the disk does, so they run on the session's own thread, one at a time. */
#ifndef CKPTD_DAEMON_SESSION_JOB_RUNNER_H
#define CKPTD_DAEMON_SESSION_JOB_RUNNER_H

#include "daemon/pipeline/dedup.h"
#include "daemon/pipeline/encode_pool.h"
#include "daemon/session/job.h"

/* One rank of one epoch. */
typedef struct writer_identity {
    uint64_t epoch;
    token writer;
    uint32_t rank;
    uint32_t ranks;
} writer_identity;

/* What the last save asks of retention. */
typedef struct prune_request {
    retention_policy policy;
    char best_metric[CKPTD_MAX_KEY_BYTES + 1]; /* the policy points at it */
    uint64_t lineage;
    uint64_t commit;
} prune_request;

typedef struct job_runner {
    /* These never change, so the loop may read them too. */
    writer_identity id;
    folder run; /* with only_files, just a path to show */
    bool only_files;

    encode_pool *encoders;
    int live_fd;        /* the epoch's lock; the next job waits until it is closed */
    bool lock_released; /* while a dead trainer's save awaits the other ranks */
    bool makes_epoch;   /* its folder is still to be made */
    bool has_taken_over;
    bool owes_names; /* a save that failed may have left its names half given */
    folder epoch;    /* opened by the first job */
    pool *io;        /* likewise */
    catalog list;
    prune_request to_prune;
    dedup_history history;
    /* The newest file that failed. A capture's commit gives that as its cause. */
    uint64_t failed_file_sequence;
    ckptd_error file_failure;
    uint64_t commit_sequence; /* of the last commit that has ended */
    int64_t highest_step;     /* of which it has written a part, or -1 */
    slot_map_view views[MESSAGE_MAX_SLOTS];
} job_runner;

/* Takes ownership of both descriptors. */
void job_runner_init(job_runner *self, const open_request *opened, int run_fd, int live_fd,
                     encode_pool *encoders);

/* Makes a save durable, or carries out a removal. The outcome is left in work->result. */
void job_runner_run(job_runner *self, job *work);

/* After a job whose result asks for it: moves the checkpoints that retention lets go out of sight.
 */
ckptd_code job_runner_prune(job_runner *self, ckptd_error *error);

/* Deletes what those two moved out of sight. */
ckptd_code job_runner_empty_trash(job_runner *self, ckptd_error *error);

/* How many of the run's checkpoints are known to be damaged. Only rank 0 looks. The count stays as
 * it is if that fails. */
void job_runner_count_damage(job_runner *self, size_t *damaged_count);

/* Lets go of the client's memory, which is mapped again when it is next needed. */
void job_runner_drop_slots(job_runner *self);

/* `for_good` unless the client may go on with another daemon. Without that, and with no job run,
 * it only closes the descriptors. */
void job_runner_close(job_runner *self, bool for_good);

#endif
