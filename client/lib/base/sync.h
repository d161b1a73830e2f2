/* What the threads of one handle share: its one lock, its one condition, and the warnings on their
 * way to the caller. The slot pool, the ledger, the connection and the device waiter each own their
 * state, and this lock guards all of it.
 *
 * The library's own threads never call a hook, and no hook is called with the lock held. All below
 * needs the lock, unless it says otherwise. */
#ifndef CKPTD_LIB_BASE_SYNC_H
#define CKPTD_LIB_BASE_SYNC_H

#include <pthread.h>

#include "client/lib/base/config.h"

#define SYNC_MAX_WARNINGS 32

typedef struct handle_sync {
    const handle_config *config;
    /* Appends to a timeout's message what is known of its cause. Called with the lock held. */
    void (*explain_timeout)(void *context, ckptd_error *error);
    void (*on_pause)(void *context); /* before a caller waits, likewise. It may be NULL */
    void *context;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    uint64_t progress_ms; /* when any thread last got somewhere */
    bool stopping;        /* the handle is being freed, so its threads must end */
    bool replaced;        /* this process has opened the run again, with a newer handle */
    char *warnings[SYNC_MAX_WARNINGS];
    size_t warning_count;
} handle_sync;

/* These two are for when there is no other thread. Freeing passes the last warnings on. */
void sync_init(handle_sync *sync, const handle_config *config,
               void (*explain_timeout)(void *context, ckptd_error *error), void *context);
void sync_free(handle_sync *sync);

void sync_lock(handle_sync *sync);
void sync_unlock(handle_sync *sync);

/* Unlocks, and passes queued warnings to the hook. Only for the caller's thread. */
void sync_unlock_and_warn(handle_sync *sync);

/* For the library's threads: sleeps until the next sync_notify. The caller's uses a waiter. */
void sync_sleep(handle_sync *sync);

/* Something has changed, so every wait looks again. */
void sync_notify(handle_sync *sync);

/* Work has advanced, so every wait starts its timeout afresh. */
void sync_note_progress(handle_sync *sync);

/* Both of those. */
void sync_notify_progress(handle_sync *sync);

/* Queues a warning for the caller's thread. It is dropped if too many wait, or memory runs out. */
void sync_warn(handle_sync *sync, const char *format, ...) PRINTF_LIKE(2);

/* What keeps happening is warned about the first, second, fourth... time. */
static inline bool sync_is_worth_warning(uint64_t count)
{
    return (count & (count - 1)) == 0;
}

ckptd_code sync_check_not_replaced(const handle_sync *sync, ckptd_error *error);

#endif
