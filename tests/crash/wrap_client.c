/* What the driver replaces in the library, beyond storage calls and allocation. */
#include <errno.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/format/side_file.h"
#include "common/repo/recovery.h"
#include "common/util/clock.h"
#include "tests/crash/inject.h"

/* Where a lock cannot show that a writer is dead, recovery watches it for seconds. Inside recovery,
 * then, sleeping only moves the clock on. */
static _Thread_local bool hurried;
static _Thread_local time_t skipped_s;

WRAP(ckptd_code, recovery_settle, const folder *run, catalog *list, const folder *pending,
     uint64_t timeout_ms, const ckptd_hooks *hooks, uint64_t *standing, ckptd_error *error)
{
    hurried = !shared->real_time;
    const ckptd_code code =
        __real_recovery_settle(run, list, pending, timeout_ms, hooks, standing, error);
    hurried = false;
    skipped_s = 0;
    return code;
}

WRAP(int, nanosleep, const struct timespec *duration, struct timespec *left)
{
    if (hurried) {
        skipped_s += 3;
        return 0;
    }
    return __real_nanosleep(duration, left);
}

WRAP(int, clock_gettime, clockid_t clock, struct timespec *now)
{
    const int result = __real_clock_gettime(clock, now);
    now->tv_sec += skipped_s;
    return result;
}

WRAP(char *, strdup, const char *text)
{
    return inject(CALL_MEMORY, -1) ? NULL : __real_strdup(text);
}

/* A thread's stack is an allocation too. */
WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument)
{
    return inject(CALL_MEMORY, -1) ? ENOMEM
                                   : __real_pthread_create(thread, attributes, run, argument);
}

static ckptd_code unless_ignored(checksum which, ckptd_code code)
{
    return shared->ignored == which && code == CKPTD_ERR_DAMAGED ? CKPTD_OK : code;
}

WRAP(bool, checksum_matches, const char *tail, hash128 hash)
{
    return shared->ignored == CHECKSUM_TRAILER || __real_checksum_matches(tail, hash);
}

WRAP(ckptd_code, side_file_read, store checkpoint, const char *name, const file_record *listed,
     void *data, ckptd_error *error)
{
    return unless_ignored(CHECKSUM_SIDE,
                          __real_side_file_read(checkpoint, name, listed, data, error));
}

WRAP(ckptd_code, chunk_decode, chunk_decoder *decoder, const void *stored, size_t stored_size,
     void *raw, size_t raw_size, hash128 hash, ckptd_error *error)
{
    return unless_ignored(CHECKSUM_CHUNK, __real_chunk_decode(decoder, stored, stored_size, raw,
                                                              raw_size, hash, error));
}
