/* A fixed set of threads that start tasks in the order submitted. */
#ifndef CKPTD_UTIL_POOL_H
#define CKPTD_UTIL_POOL_H

#include <stdbool.h>
#include <stddef.h>

#include "common/util/error.h"

/* Embed it in the task's own struct. The pool does not touch it once `run` has begun. */
typedef struct pool_task {
    void (*run)(struct pool_task *task, unsigned worker);
    struct pool_task *next;
} pool_task;

#define CONTAINER_OF(pointer, type, member) \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

typedef struct pool pool;

/* Threads of a `background` pool give way to the trainer's. */
ckptd_code pool_create(const char *name, unsigned size, bool background, pool **created,
                       ckptd_error *error);
void pool_submit(pool *workers, pool_task *task);
/* Finishes all tasks first. NULL is fine. */
void pool_free(pool *workers);

#endif
