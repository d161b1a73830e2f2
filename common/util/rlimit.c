#include "common/util/rlimit.h"

#include <pthread.h>
#include <sys/resource.h>

#include "common/util/size.h"

#define STACK_BYTES (8 * MIB)

static const struct {
    unsigned resource;
    const char *key;
    const char *flag;
    uint64_t plenty;
} kinds[RLIMIT_KIND_COUNT] = {
    {RLIMIT_FSIZE, "file_bytes", "-f", COUNT_LIMIT - 1},
    {RLIMIT_AS, "address_bytes", "-v", COUNT_LIMIT - 1},
    {RLIMIT_DATA, "data_bytes", "-d", COUNT_LIMIT - 1},
    {RLIMIT_CPU, "cpu_seconds", "-t", COUNT_LIMIT - 1},
    {RLIMIT_STACK, "stack_bytes", "-s", STACK_BYTES},
    {RLIMIT_NOFILE, "open_files", "-n", 65536},
    {RLIMIT_NPROC, "processes", "-u", 65536},
};

rlimit_set rlimit_of_process(void)
{
    rlimit_set set;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
        getrlimit(kinds[i].resource, &limit);
        set.values[i] = size_min(limit.rlim_max, kinds[i].plenty);
    }
    return set;
}

void rlimit_lift(void)
{
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        struct rlimit limit;
        if (getrlimit(kinds[i].resource, &limit) == 0) {
            limit.rlim_cur = limit.rlim_max;
            setrlimit(kinds[i].resource, &limit);
        }
    }
    pthread_attr_t attributes;
    if (pthread_getattr_default_np(&attributes) == 0) {
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        pthread_setattr_default_np(&attributes);
        pthread_attr_destroy(&attributes);
    }
}

const char *rlimit_find_lower(const rlimit_set *one, const rlimit_set *other)
{
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (one->values[i] < other->values[i]) {
            return kinds[i].flag;
        }
    }
    return NULL;
}

void rlimit_write(const rlimit_set *set, json_out *out, cJSON *object)
{
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        json_add_count(out, object, kinds[i].key, set->values[i]);
    }
}

rlimit_set rlimit_read(json_in *in, const cJSON *object)
{
    rlimit_set set;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        set.values[i] = json_count_or(in, object, kinds[i].key, 0);
    }
    return set;
}
