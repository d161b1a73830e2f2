/* An open run: it holds the parts, wires them together, and starts and ends their threads. Each
 * part owns its state, and none of them knows the handle.
 *
 *     pool      ckptd-keeper     makes, faults in, pins and frees slots
 *     daemon    ckptd-link       owns the socket, sends saves in order, and takes their outcomes
 *     devices   ckptd-handover   waits for device copies, and paces them
 *     fence     ckptd-copier     copies deferred host tensors, under a lock of its own
 */
#ifndef CKPTD_LIB_SESSION_HANDLE_H
#define CKPTD_LIB_SESSION_HANDLE_H

#include "client/lib/session/fence.h"
#include "client/lib/session/save_history.h"

/* Its place among the handles of this process. That list's own lock guards it. */
typedef struct handle_registration {
    LIST_ENTRY(ckptd) link;
    unsigned borrowers;
    bool superseded; /* it has given the run up to a newer handle */
} handle_registration;

/* The capture that is open, if its folder is. Only the caller's thread touches it. */
typedef struct open_capture {
    folder staging;
    int64_t step;
    uint64_t repeat;
    uint64_t file_count; /* the rest is of the stock files so far */
    uint64_t first_sequence;
    uint64_t slot_bytes;
    uint64_t signature;
    uint64_t stall_ns;
} open_capture;

struct ckptd {
    /* Fixed once it is open. */
    pid_t pid;
    handle_config config;
    open_run run;

    handle_registration registration;
    save_history history;
    open_capture capture;

    /* Its lock guards all below. */
    handle_sync sync;
    ledger saves;
    trainer_report report;
    slot_pool pool;
    daemon_sync daemon;
    device_waiter devices;
    fence_state fence;
    uint64_t restored_from_memory_bytes;
};

/* NULL if memory ran out. It has no options, no run and no thread yet. */
ckptd *handle_create(void);

/* Once the run is open. */
ckptd_code handle_start(ckptd *handle, ckptd_error *error);

/* Ends the threads, closes the run and frees all, whatever was set up. If a device is stuck, the
 * handle and its slots are leaked. */
void handle_destroy(ckptd *handle);

/* Fails for NULL, and in a forked child. */
ckptd_code handle_check(const ckptd *handle, ckptd_error *error);

/* The same, and for a handle of lone files. */
ckptd_code handle_check_run(const ckptd *handle, ckptd_error *error);

/* With the lock. */
ckptd_stats handle_stats(const ckptd *handle);

#endif
