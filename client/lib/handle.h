/* An open run. Besides the caller's thread, three of its own share it, all under one mutex:
 *
 *     link      owns the socket: connects, sends saves in order, and hears their outcomes
 *     keeper    makes, warms, pins and frees slots
 *     handover  waits for device copies; started by the first CUDA save
 *
 * None of them calls a hook, and no hook is called with the mutex held. */
#ifndef CKPTD_LIB_HANDLE_H
#define CKPTD_LIB_HANDLE_H

#include "client/lib/keeper.h"
#include "client/lib/ledger.h"
#include "client/lib/link.h"
#include "proto/store/epoch.h"

#define HANDLE_DEFAULT_TIMEOUT_MS 300000

struct ckptd {
    /* Fixed once it is open. */
    pid_t pid;
    ckptd_hooks hooks;
    uint64_t timeout_ms;
    ckptd_codec codec;
    unsigned threads;       /* that copy and warm */
    unsigned given_threads; /* the option as it was given, for reads */
    folder run;
    char absolute_path[PATH_MAX];
    epoch era;
    token writer;

    /* The registry's. */
    LIST_ENTRY(ckptd) registered;
    dev_t device;
    ino_t inode;
    unsigned borrowers;

    /* The caller's thread's. */
    uint64_t lineage; /* 0 until a restore or the first save settles it */
    retention_policy retention;
    cuda_stager *stager;
    bool handover_started;
    pthread_t handover_thread;

    pthread_mutex_t mutex;
    pthread_cond_t changed; /* broadcast on every change below */
    bool stopping;
    uint64_t progress_ms; /* when any of its threads last got somewhere */
    ARRAY(char *) warnings;
    ckptd_stats stats;
    ledger saves;
    link_state link;
    keeper_state keeper;
};

/* Fails for NULL, and in a forked child. */
ckptd_code handle_check(const ckptd *handle, ckptd_error *error);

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

#endif
