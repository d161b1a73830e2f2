/* Threads that take no signals, and work shared among a few of them. */
#ifndef CKPTD_UTIL_THREAD_H
#define CKPTD_UTIL_THREAD_H

#include <pthread.h>
#include <stdint.h>

#include "common/util/error.h"

#define THREAD_MAX_TEAM 64

/* `name` has at most 15 bytes. */
ckptd_code thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                        ckptd_error *error);

/* The CPUs that this process may run on. */
unsigned thread_cpu_count(void);

#define THREAD_MIN_WRITERS 6 /* the I/O threads of a run, unless there are more encoders */
#define THREAD_MAX_ENCODERS 64
#define THREAD_MAX_USUAL_ENCODERS 16 /* which outrun any disk */

/* How many threads a daemon with so many CPUs encodes with, unless it is told. */
unsigned thread_encoder_count(unsigned cpus);

/* Calls work(argument, member) on up to `size` threads and waits for them. Member 0 is the calling
 * thread. Fewer may run if threads cannot be started, so members must take work from a common
 * supply until it is empty. */
void thread_team(unsigned size, void (*work)(void *argument, unsigned member), void *argument);

/* A condition variable on the monotonic clock, and a bounded wait for it. */
void thread_cond_init(pthread_cond_t *condition);
void thread_cond_wait_ms(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t timeout_ms);

#endif
