#include "daemon/pipeline/stream_window.h"

void stream_window_init(stream_window *self)
{
    pthread_mutex_init(&self->mutex, NULL);
    pthread_cond_init(&self->changed, NULL);
}

void stream_window_destroy(stream_window *self)
{
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->mutex);
}

bool stream_window_fill(stream_window *self, uint64_t filled_bytes)
{
    pthread_mutex_lock(&self->mutex);
    const bool fits = filled_bytes >= self->filled_bytes && filled_bytes <= self->data_bytes;
    if (fits && self->failure.code == CKPTD_OK) {
        self->filled_bytes = filled_bytes;
        pthread_cond_signal(&self->changed);
    }
    pthread_mutex_unlock(&self->mutex);
    return fits;
}

bool stream_window_break(stream_window *self, const ckptd_error *cause)
{
    pthread_mutex_lock(&self->mutex);
    const bool broken = self->filled_bytes < self->data_bytes;
    if (broken && self->failure.code == CKPTD_OK) {
        self->failure = *cause;
    }
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    return broken;
}

void stream_window_consume(stream_window *self, uint64_t consumed_bytes)
{
    if (self->ring_bytes > 0) {
        atomic_store(&self->consumed_bytes, consumed_bytes);
        self->on_consumed(self->context);
    }
}
