/* The resource limits (`ulimit`) that can make a save fail. A daemon inherits them from the job
 * that starts it, and cannot raise the hard ones. */
#ifndef CKPTD_UTIL_RLIMIT_H
#define CKPTD_UTIL_RLIMIT_H

#include "common/util/json.h"

#define RLIMIT_KIND_COUNT 7

/* Hard limits. Each is cut to a value that is more than any daemon needs, so that sets which differ
 * only above that are equal. */
typedef struct rlimit_set {
    uint64_t values[RLIMIT_KIND_COUNT];
} rlimit_set;

rlimit_set rlimit_of_process(void);

/* Raises each soft limit to its hard one, and gives new threads the usual stack whatever
 * `ulimit -s` was at the start. */
void rlimit_lift(void);

/* The flag of `ulimit`, such as "-f", for a limit that is lower in `one`; NULL if none is. */
const char *rlimit_find_lower(const rlimit_set *one, const rlimit_set *other);

void rlimit_write(const rlimit_set *set, json_out *out, cJSON *object);
/* One that is absent is 0. */
rlimit_set rlimit_read(json_in *in, const cJSON *object);

#endif
