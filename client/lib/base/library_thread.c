#include "client/lib/base/library_thread.h"

#include "common/util/clock.h"
#include "common/util/thread.h"

ckptd_code library_thread_start(library_thread *self, const char *name, void *(*run)(void *),
                                void *argument, ckptd_error *error)
{
    if (!self->started) {
        TRY(thread_start(&self->id, name, run, argument, error));
        self->started = true;
    }
    return CKPTD_OK;
}

void library_thread_join(library_thread *self)
{
    if (self->started) {
        pthread_join(self->id, NULL);
        self->started = false;
    }
}

bool library_thread_join_within(library_thread *self, uint64_t patience_ms)
{
    if (!self->started) {
        return true;
    }
    self->started = false;
    const struct timespec deadline =
        clock_timespec(clock_read_ns(CLOCK_REALTIME) + patience_ms * NS_PER_MS);
    return pthread_timedjoin_np(self->id, NULL, &deadline) == 0 || pthread_detach(self->id) != 0;
}
