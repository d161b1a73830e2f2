#include "common/util/pool.h"

#include <assert.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/util/thread.h"

/* Low enough to leave a busy trainer nine tenths of a core, and high enough not to starve. */
enum { BACKGROUND_NICE = 10 };

struct pool {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    pool_task *first;
    pool_task *last;
    bool background;
    bool stopping;
    unsigned next_number; /* for the next worker that begins */
    unsigned started;
    pthread_t threads[];
};

static void lower_priority(void)
{
    const struct sched_param none = {0};
    sched_setscheduler(0, SCHED_BATCH, &none);
    if (getpriority(PRIO_PROCESS, 0) < BACKGROUND_NICE) {
        setpriority(PRIO_PROCESS, 0, BACKGROUND_NICE); /* on Linux, of this thread alone */
    }
}

static void *run_worker(void *argument)
{
    pool *workers = argument;
    if (workers->background) {
        lower_priority();
    }
    pthread_mutex_lock(&workers->mutex);
    const unsigned number = workers->next_number++;
    while (workers->first != NULL || !workers->stopping) {
        pool_task *task = workers->first;
        if (task == NULL) {
            pthread_cond_wait(&workers->changed, &workers->mutex);
            continue;
        }
        workers->first = task->next;
        pthread_mutex_unlock(&workers->mutex);
        task->run(task, number);
        pthread_mutex_lock(&workers->mutex);
    }
    pthread_mutex_unlock(&workers->mutex);
    return NULL;
}

ckptd_code pool_create(const char *name, unsigned size, bool background, pool **created,
                       ckptd_error *error)
{
    pool *workers = calloc(1, sizeof *workers + size * sizeof(pthread_t));
    if (workers == NULL) {
        return error_no_memory(error);
    }
    pthread_mutex_init(&workers->mutex, NULL);
    pthread_cond_init(&workers->changed, NULL);
    workers->background = background;
    for (; workers->started < size; workers->started++) {
        const ckptd_code code =
            thread_start(&workers->threads[workers->started], name, run_worker, workers, error);
        if (code != CKPTD_OK) {
            pool_free(workers);
            return code;
        }
    }
    *created = workers;
    return CKPTD_OK;
}

void pool_submit(pool *workers, pool_task *task)
{
    assert(task->run != NULL && workers->started > 0);
    task->next = NULL;
    pthread_mutex_lock(&workers->mutex);
    if (workers->first == NULL) {
        workers->first = task;
    } else {
        workers->last->next = task;
    }
    workers->last = task;
    pthread_cond_signal(&workers->changed);
    pthread_mutex_unlock(&workers->mutex);
}

void pool_free(pool *workers)
{
    if (workers == NULL) {
        return;
    }
    pthread_mutex_lock(&workers->mutex);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->changed);
    pthread_mutex_unlock(&workers->mutex);
    for (unsigned i = 0; i < workers->started; i++) {
        pthread_join(workers->threads[i], NULL);
    }
    assert(workers->first == NULL);
    pthread_cond_destroy(&workers->changed);
    pthread_mutex_destroy(&workers->mutex);
    free(workers);
}
