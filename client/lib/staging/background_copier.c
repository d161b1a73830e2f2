#include "client/lib/staging/background_copier.h"

#include <sched.h>

#include "common/util/size.h"
#include "common/util/thread.h"

/* About 50 microseconds, which is how long a thread of the trainer's waits for its core. */
#define BACKGROUND_PIECE_BYTES (MIB / 2)
#define HURRIED_PIECE_BYTES (2 * MIB)

void background_copier_init(background_copier *self)
{
    *self = (background_copier){0};
    pthread_mutex_init(&self->mutex, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->is_idle, NULL);
}

static uint64_t left_bytes(const background_copier *self)
{
    return self->rest.to - self->rest.from;
}

/* With the mutex held, which it releases meanwhile. */
static void copy_piece(background_copier *self, uint64_t piece_bytes)
{
    const copy_range piece = copy_list_next_piece(&self->list, &self->rest, piece_bytes);
    self->rest.target += piece.to - self->rest.from;
    self->rest.from = piece.to;
    self->busy++;
    pthread_mutex_unlock(&self->mutex);
    copy_list_run(&self->list, &piece, 1);
    pthread_mutex_lock(&self->mutex);
    if (--self->busy == 0 && left_bytes(self) == 0) {
        pthread_cond_broadcast(&self->is_idle);
    }
}

static void *run_in_background(void *argument)
{
    background_copier *self = argument;
    /* Such a thread preempts nobody when it wakes. A policy that is gentler already is kept. */
    const struct sched_param none = {0};
    if (sched_getscheduler(0) != SCHED_IDLE) {
        sched_setscheduler(0, SCHED_BATCH, &none);
    }
    pthread_mutex_lock(&self->mutex);
    while (!self->stopping) {
        if (left_bytes(self) == 0) {
            pthread_cond_wait(&self->has_work, &self->mutex);
            continue;
        }
        copy_piece(self, BACKGROUND_PIECE_BYTES);
        pthread_mutex_unlock(&self->mutex);
        sched_yield();
        pthread_mutex_lock(&self->mutex);
    }
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

void background_copier_start(background_copier *self, copy_list *list, const copy_range *range,
                             unsigned threads)
{
    if (list->all.count == 0) {
        return;
    }
    const uint64_t wanted =
        size_min(size_max(copy_list_team_size(list->size_bytes, threads / 2), 1),
                 BACKGROUND_COPIER_MAX_THREADS);
    pthread_mutex_lock(&self->mutex);
    copy_list_free(&self->list);
    self->list = *list;
    self->rest = *range;
    *list = (copy_list){0};
    /* Without a thread, the fence does all the work. */
    ckptd_error ignored;
    while (self->started < wanted && thread_start(&self->threads[self->started], "ckptd-copier",
                                                  run_in_background, self, &ignored) == CKPTD_OK) {
        self->started++;
    }
    pthread_mutex_unlock(&self->mutex);
    pthread_cond_broadcast(&self->has_work);
}

static void hurry(void *argument, unsigned member)
{
    (void)member;
    background_copier *self = argument;
    pthread_mutex_lock(&self->mutex);
    while (left_bytes(self) > 0) {
        copy_piece(self, HURRIED_PIECE_BYTES);
    }
    while (self->busy > 0) {
        pthread_cond_wait(&self->is_idle, &self->mutex);
    }
    pthread_mutex_unlock(&self->mutex);
}

void background_copier_finish(background_copier *self, unsigned threads)
{
    pthread_mutex_lock(&self->mutex);
    const uint64_t size_bytes = size_min(left_bytes(self), self->list.size_bytes);
    pthread_mutex_unlock(&self->mutex);
    thread_team(copy_list_team_size(size_bytes, threads), hurry, self);
}

void background_copier_cancel(background_copier *self)
{
    pthread_mutex_lock(&self->mutex);
    self->rest.to = self->rest.from;
    pthread_mutex_unlock(&self->mutex);
    hurry(self, 0);
}

void background_copier_free(background_copier *self)
{
    pthread_mutex_lock(&self->mutex);
    self->stopping = true;
    pthread_cond_broadcast(&self->has_work);
    pthread_mutex_unlock(&self->mutex);
    for (unsigned i = 0; i < self->started; i++) {
        pthread_join(self->threads[i], NULL);
    }
    copy_list_free(&self->list);
    pthread_cond_destroy(&self->is_idle);
    pthread_cond_destroy(&self->has_work);
    pthread_mutex_destroy(&self->mutex);
}
