/* How much of a save's data is there. Usually all of it is. A state that is larger than its slot
 * passes through the slot as through a ring: the loop says how far the client has filled, and the
 * writer how far it has consumed. Offsets count as if the slot held everything. */
#ifndef CKPTD_DAEMON_PIPELINE_STREAM_WINDOW_H
#define CKPTD_DAEMON_PIPELINE_STREAM_WINDOW_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/util/error.h"

typedef struct stream_window {
    uint64_t ring_bytes; /* 0 if the slot holds everything */
    uint64_t data_bytes;

    pthread_mutex_t mutex; /* the writer guards its own state with these too */
    pthread_cond_t changed;
    uint64_t filled_bytes;
    ckptd_error failure; /* why the rest will never come, if so */

    _Atomic uint64_t consumed_bytes;
    void (*on_consumed)(void *context); /* called on the writer's thread */
    void *context;
} stream_window;

/* Sets up all but the two sizes and the callback. */
void stream_window_init(stream_window *self);
void stream_window_destroy(stream_window *self);

/* False if that is less than before, or more than there is. */
bool stream_window_fill(stream_window *self, uint64_t filled_bytes);

/* Says that no more will come. Returns whether anything was still missing. The first cause stays.
 */
bool stream_window_break(stream_window *self, const ckptd_error *cause);

void stream_window_consume(stream_window *self, uint64_t consumed_bytes);

#endif
