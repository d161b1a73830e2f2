/* Copies deferred host tensors on whatever cores are idle.
 *
 * Its threads give way by yielding between short pieces, and not by a low priority. A thread of low
 * priority that was preempted within a piece would hold up the fence for as long as the machine is
 * busy, and raising a priority again takes a privilege. One that has yielded holds nothing.
 *
 * It has a lock of its own, and any thread may finish or cancel. */
#ifndef CKPTD_LIB_STAGING_BACKGROUND_COPIER_H
#define CKPTD_LIB_STAGING_BACKGROUND_COPIER_H

#include <pthread.h>

#include "client/lib/staging/copy_list.h"

#define BACKGROUND_COPIER_MAX_THREADS 4

typedef struct background_copier {
    pthread_mutex_t mutex;
    pthread_cond_t has_work;
    pthread_cond_t is_idle;
    copy_list list;
    copy_range rest; /* that no thread has taken */
    unsigned busy;   /* threads that are within a piece */
    bool stopping;
    unsigned started;
    pthread_t threads[BACKGROUND_COPIER_MAX_THREADS];
} background_copier;

void background_copier_init(background_copier *self);
void background_copier_free(background_copier *self);

/* Takes the list, and starts on it with half of `threads`. The list before it must have been
 * finished or cancelled. */
void background_copier_start(background_copier *self, copy_list *list, const copy_range *range,
                             unsigned threads);

/* Both return once no source is read any more. The first copies what is left, on the calling thread
 * and up to `threads` in all. */
void background_copier_finish(background_copier *self, unsigned threads);
void background_copier_cancel(background_copier *self);

#endif
