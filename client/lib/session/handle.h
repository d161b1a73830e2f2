/* An open run. Besides the caller's thread, three of its own share it, all under one mutex:
 *
 *     link      owns the socket: connects, sends saves in order, and hears their outcomes
 *     keeper    makes, warms, pins and frees slots
 *     handover  waits for device copies, and paces them; started by the first use of CUDA
 *
 * Deferred host tensors are copied by threads that share only the copier.
 *
 * None of them calls a hook, and no hook is called with the mutex held. */
#ifndef CKPTD_LIB_SESSION_HANDLE_H
#define CKPTD_LIB_SESSION_HANDLE_H

#include "client/lib/ledger/ledger.h"
#include "client/lib/ledger/trainer_report.h"
#include "client/lib/slots/reservation.h"
#include "client/lib/slots/slot_pool.h"
#include "client/lib/staging/background_copier.h"
#include "client/lib/transport/connection.h"
#include "common/repo/epoch.h"

/* Device copies that the caller's thread waits for. */
typedef struct awaited_copies {
    cuda_batch *copies; /* NULL once they have landed or failed */
    ckptd_error result;
} awaited_copies;

/* The save with deferred tensors. There is one at most, since the next save fences it. */
typedef struct deferral {
    uint64_t sequence; /* 0 once its fence has ended */
    uint64_t stall_ns; /* so far */
    copier host;
} deferral;

struct ckptd {
    /* Fixed once it is open. */
    pid_t pid;
    ckptd_hooks hooks;
    uint64_t timeout_ms;
    ckptd_codec codec;
    ckptd_on_busy on_busy;
    ckptd_on_error on_error;
    unsigned threads;       /* that copy and warm */
    unsigned given_threads; /* the option as it was given, for reads */
    folder run;
    char absolute_path[PATH_MAX];
    epoch era;
    uint32_t rank;
    uint32_t ranks;

    /* The registry's. */
    LIST_ENTRY(ckptd) registered;
    dev_t device;
    ino_t inode;
    unsigned borrowers;
    bool gave_way;

    /* The caller's thread's. */
    uint64_t lineage; /* 0 until a restore or the first save settles it */
    retention_policy retention;
    uint64_t restores_begun;
    char best_metric[CKPTD_MAX_KEY_BYTES + 1];
    ARRAY(int64_t) saved_steps; /* with several ranks */
    bool warned_of_metric;
    bool warned_of_memory_only;
    cuda_stager *stager;
    bool handover_started;
    pthread_t handover_thread;

    pthread_mutex_t mutex;
    pthread_cond_t changed; /* broadcast on every change below */
    bool stopping;
    bool replaced;        /* by a newer handle on the same run */
    uint64_t progress_ms; /* when any of its threads last got somewhere */
    ARRAY(char *) warnings;
    ckptd_stats stats;
    ledger saves;
    untold news;
    uint64_t nan_saves;
    uint64_t steps_below;                      /* above every step accepted */
    awaited_copies awaited[MESSAGE_MAX_SLOTS]; /* by slot */
    deferral deferred;
    grant memory;
    connection_state link;
    slot_pool_state keeper;
};

/* Fails for NULL, and in a forked child. */
ckptd_code handle_check(const ckptd *handle, ckptd_error *error);

/* With the mutex held: fails once a newer handle has the run. */
ckptd_code handle_check_current(const ckptd *handle, ckptd_error *error);

/* What keeps happening is warned about the first, second, fourth... time. */
static inline bool handle_is_worth_warning(uint64_t count)
{
    return (count & (count - 1)) == 0;
}

/* With the mutex held: something has advanced, so waits may look again and start their timeout
 * afresh. */
void handle_advanced(ckptd *handle);

/* With the mutex held: queues a warning for the caller's thread. */
void handle_warn(ckptd *handle, const char *format, ...) PRINTF_LIKE(2);

/* Releases the mutex, and passes queued warnings to the hook. Only for the caller's thread. */
void handle_unlock(ckptd *handle);

/* One wait, however many pauses it takes. */
typedef struct waiter {
    const ckptd_hooks *hooks;
    uint64_t began_ms;
    uint64_t polled_ms;
} waiter;

waiter handle_waiter(const ckptd *handle);

/* With the mutex held: sleeps until something changes, or for a moment. It fails if the user
 * interrupts or nothing has advanced for the timeout, with a message that ends in `awaited`. */
ckptd_code handle_pause(ckptd *handle, waiter *wait, const char *awaited, ckptd_error *error);

/* With the mutex held: lets the hooks run if they are due, as a pause does, but does not sleep. */
ckptd_code handle_poll(ckptd *handle, waiter *wait, const char *awaited, ckptd_error *error);

#endif
