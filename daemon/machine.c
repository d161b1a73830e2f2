#include "daemon/machine.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "proto/base/size.h"
#include "proto/base/text.h"

/* "max", a missing file and version 1's huge stand-in for no limit all give UINT64_MAX. */
static uint64_t read_limit(const char *root, const char *group, const char *name)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s%s/%s", root, group, name);
    FILE *stream = fopen(path, "re");
    if (stream == NULL) {
        return UINT64_MAX;
    }
    char text[32];
    uint64_t limit = 0;
    const bool found = fgets(text, sizeof text, stream) != NULL && text_parse_count(text, &limit);
    fclose(stream);
    return found ? limit : UINT64_MAX;
}

/* Walks up from `group`, which it cuts short on the way. */
static uint64_t lowest_limit(const char *root, char *group, const char *name)
{
    uint64_t limit = read_limit(root, group, name);
    for (char *last = NULL; (last = strrchr(group, '/')) != NULL;) {
        *last = '\0';
        limit = size_min(limit, read_limit(root, group, name));
    }
    return limit;
}

uint64_t machine_memory_bytes(void)
{
    uint64_t limit = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    FILE *stream = fopen("/proc/self/cgroup", "re");
    if (stream == NULL) {
        return limit;
    }
    for (char line[PATH_MAX]; fgets(line, sizeof line, stream) != NULL;) {
        line[strcspn(line, "\n")] = '\0';
        char *version_1 = strstr(line, ":memory:");
        if (strncmp(line, "0::", 3) == 0) {
            limit = size_min(limit, lowest_limit("/sys/fs/cgroup", line + 3, "memory.max"));
        } else if (version_1 != NULL) {
            limit = size_min(limit, lowest_limit("/sys/fs/cgroup/memory", version_1 + 8,
                                                 "memory.limit_in_bytes"));
        }
    }
    fclose(stream);
    return limit;
}

uint64_t machine_raise_fd_limit(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    const struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}
