#include "common/util/machine.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/util/size.h"
#include "common/util/text.h"

/* The number after `key` at the start of a line, or `absent`. That is also the result for "max" and
 * for the huge number that stands for it in version 1 of cgroups. */
static uint64_t read_number(const char *directory, const char *name, const char *key,
                            uint64_t absent)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *stream = fopen(path, "re");
    if (stream == NULL) {
        return absent;
    }
    uint64_t number = 0;
    bool found = false;
    for (char line[128]; !found && fgets(line, sizeof line, stream) != NULL;) {
        const char *rest = line + strlen(key);
        found = strncmp(line, key, strlen(key)) == 0 &&
                text_parse_count(rest + strspn(rest, " \t"), &number) != NULL;
    }
    fclose(stream);
    return found ? number : absent;
}

typedef struct cgroup_kind {
    const char *marker; /* in /proc/self/cgroup, before the group's path */
    const char *root;
    const char *limit;
    const char *usage;
    const char *cached[2];
} cgroup_kind;

static const cgroup_kind kinds[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", {"active_file ", "inactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};

static uint64_t group_bytes(const cgroup_kind *kind, const char *directory, bool less_used)
{
    const uint64_t limit = read_number(directory, kind->limit, "", UINT64_MAX);
    if (limit == UINT64_MAX || !less_used) {
        return limit;
    }
    uint64_t used = read_number(directory, kind->usage, "", 0);
    for (size_t i = 0; i < COUNT_OF(kind->cached); i++) {
        used -= size_min(used, read_number(directory, "memory.stat", kind->cached[i], 0));
    }
    return limit - size_min(limit, used);
}

/* The lowest over this process's groups and their parents. */
static uint64_t cgroup_bytes(bool less_used)
{
    uint64_t lowest = UINT64_MAX;
    FILE *stream = fopen("/proc/self/cgroup", "re");
    if (stream == NULL) {
        return lowest;
    }
    for (char line[PATH_MAX]; fgets(line, sizeof line, stream) != NULL;) {
        line[strcspn(line, "\n")] = '\0';
        for (const cgroup_kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
            const char *marker = strstr(line, kind->marker);
            if (marker == NULL) {
                continue;
            }
            char directory[PATH_MAX + 64];
            snprintf(directory, sizeof directory, "%s%s/", kind->root,
                     marker + strlen(kind->marker));
            for (char *last = NULL;
                 (last = strrchr(directory + strlen(kind->root), '/')) != NULL;) {
                *last = '\0';
                lowest = size_min(lowest, group_bytes(kind, directory, less_used));
            }
        }
    }
    fclose(stream);
    return lowest;
}

uint64_t machine_memory_bytes(void)
{
    return size_min((uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE),
                    cgroup_bytes(false));
}

uint64_t machine_available_bytes(void)
{
    return size_min(read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX / KIB) * KIB,
                    cgroup_bytes(true));
}

uint64_t machine_raise_fd_limit(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    const struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

unsigned machine_umask(void)
{
    const uint64_t digits = read_number("/proc/self", "status", "Umask:", 77); /* they are octal */
    return (unsigned)(digits / 100 % 10 << 6 | digits / 10 % 10 << 3 | digits % 10);
}
