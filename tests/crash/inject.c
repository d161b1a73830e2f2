#include "tests/crash/inject.h"

#include <cJSON.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util/clock.h"

static bool is_armed(void)
{
    return shared != NULL && shared->armed == own_side;
}

static bool is_in_hung_folder(int fd)
{
    char link[40];
    char path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/hung") != NULL;
}

static bool stutter(void)
{
    static _Thread_local bool interrupted;
    interrupted = !interrupted;
    shared->hits++;
    errno = EINTR;
    return interrupted;
}

bool inject(unsigned call, int fd)
{
    if (!is_armed()) {
        return false;
    }
    const fault planned = shared->planned;
    if ((planned.calls & call) == 0 || (planned.does == EFFECT_HANG && !is_in_hung_folder(fd))) {
        return false;
    }
    if (planned.does == EFFECT_STUTTER) {
        return stutter();
    }
    const uint64_t number = ++shared->calls;
    if (number < planned.at || (number > planned.at && !planned.for_good)) {
        return false;
    }
    shared->hits++;
    if (planned.does == EFFECT_FAIL) {
        errno = planned.number;
        return true;
    }
    if (planned.does != EFFECT_HANG) {
        const pid_t trainer = shared->trainer;
        if (planned.does == EFFECT_KILL_BOTH && trainer > 0) {
            kill(trainer, SIGKILL);
        }
        raise(SIGKILL);
    }
    while (is_armed()) {
        clock_sleep_ms(1);
    }
    return false;
}

size_t inject_length(size_t size_bytes)
{
    return is_armed() && shared->planned.does == EFFECT_STUTTER ? (size_bytes + 1) / 2 : size_bytes;
}

WRAP(void *, malloc, size_t size)
{
    return inject(CALL_MEMORY, -1) ? NULL : __real_malloc(size);
}

WRAP(void *, calloc, size_t count, size_t size)
{
    return inject(CALL_MEMORY, -1) ? NULL : __real_calloc(count, size);
}

WRAP(void *, realloc, void *old, size_t size)
{
    return inject(CALL_MEMORY, -1) ? NULL : __real_realloc(old, size);
}

WRAP(void *, aligned_alloc, size_t alignment, size_t size)
{
    return inject(CALL_MEMORY, -1) ? NULL : __real_aligned_alloc(alignment, size);
}

WRAP(void *, mmap64, void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    return inject(CALL_MEMORY, -1) ? MAP_FAILED
                                   : __real_mmap64(address, size, protection, flags, fd, offset);
}

/* cJSON is a shared library, which --wrap does not reach. */
__attribute__((constructor)) static void wrap_cjson(void)
{
    cJSON_InitHooks(&(cJSON_Hooks){__wrap_malloc, free});
}
