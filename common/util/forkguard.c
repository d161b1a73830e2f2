#include "common/util/forkguard.h"

#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "common/util/buffer.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static ARRAY(int) guarded;
static bool disabled;

static void lock(void)
{
    if (!disabled) {
        pthread_mutex_lock(&mutex);
    }
}

static void unlock(void)
{
    if (!disabled) {
        pthread_mutex_unlock(&mutex);
    }
}

static void close_in_child(void)
{
    while (guarded.count > 0) {
        close(guarded.items[--guarded.count]);
    }
    unlock();
}

static void install(void)
{
    pthread_atfork(lock, unlock, close_in_child);
}

void forkguard_begin(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    lock();
}

int forkguard_end(int fd)
{
    int number = errno;
    if (fd >= 0 && !disabled && !array_push(&guarded, fd)) {
        close(fd);
        fd = -1;
        number = ENOMEM;
    }
    unlock();
    errno = number;
    return fd;
}

void forkguard_close(int *fd)
{
    if (*fd < 0) {
        return;
    }
    lock();
    for (size_t i = 0; i < guarded.count; i++) {
        if (guarded.items[i] == *fd) {
            guarded.items[i] = guarded.items[--guarded.count];
            break;
        }
    }
    close(*fd);
    unlock();
    *fd = -1;
}

void forkguard_disable(void)
{
    disabled = true;
}
