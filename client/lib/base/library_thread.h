/* One of a handle's long-lived threads, which may or may not have been started. Each ends once
 * `stopping` is set in the handle's sync. For the caller's thread, without the lock. */
#ifndef CKPTD_LIB_BASE_LIBRARY_THREAD_H
#define CKPTD_LIB_BASE_LIBRARY_THREAD_H

#include <pthread.h>
#include <stdbool.h>

#include "common/util/error.h"

/* Zeroed, it has not been started. */
typedef struct library_thread {
    pthread_t id;
    bool started;
} library_thread;

/* It does nothing for one that is running. */
ckptd_code library_thread_start(library_thread *self, const char *name, void *(*run)(void *),
                                void *argument, ckptd_error *error);

void library_thread_join(library_thread *self);

/* For a thread that may be inside CUDA, and never come back from a stuck device. If it has not
 * ended in time, it is detached and the result is false: all that it uses must then be leaked. */
bool library_thread_join_within(library_thread *self, uint64_t patience_ms);

#endif
