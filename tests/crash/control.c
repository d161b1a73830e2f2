#include "tests/crash/control.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util/size.h"

control *shared;
side own_side = SIDE_CLIENT;

void control_map(const char *path)
{
    const int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    void *mapped = fd < 0 || ftruncate(fd, sizeof *shared) != 0
                       ? MAP_FAILED
                       : mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) {
        perror(path);
        _exit(1);
    }
    close(fd);
    shared = mapped;
}

void control_lock(void)
{
    if (pthread_mutex_lock(&shared->mutex) == EOWNERDEAD) {
        pthread_mutex_consistent(&shared->mutex);
    }
}

void control_unlock(void)
{
    pthread_mutex_unlock(&shared->mutex);
}

uint32_t control_now(void)
{
    control_lock();
    const uint32_t now = shared->log.count + 1;
    control_unlock();
    return now;
}

void record_rewind(record *promised, uint32_t count)
{
    for (size_t step = 0; step < MAX_STEPS; step++) {
        promise *each = &promised->steps[step];
        uint32_t *times[] = {&each->tried,  &each->staged,        &each->durable,
                             &each->failed, &each->removal_asked, &each->removed};
        for (size_t i = 0; i < COUNT_OF(times); i++) {
            *times[i] = *times[i] > count + 1 ? 0 : *times[i];
        }
    }
}

void complain(const char *format, ...)
{
    if (shared->complaint[0] == '\0') {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(shared->complaint, sizeof shared->complaint, format, arguments);
        va_end(arguments);
    }
}

uint64_t random_next(uint64_t *seed)
{
    uint64_t value = *seed += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ (value >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    return value ^ (value >> 29);
}
