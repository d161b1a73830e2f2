#include "common/util/pages.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

/* Reserves a huge page more than is needed, maps over the aligned part, and returns the rest. */
static void *map_aligned(int fd, size_t size_bytes, int protection, int flags)
{
    const size_t size = size_round_up(size_bytes, (size_t)sysconf(_SC_PAGESIZE));
    char *room = mmap(NULL, size + HUGE_PAGE_BYTES, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) {
        return NULL;
    }
    const size_t before = size_round_up((uintptr_t)room, HUGE_PAGE_BYTES) - (uintptr_t)room;
    char *start = room + before;
    if (mmap(start, size, protection, flags | MAP_FIXED, fd, 0) == MAP_FAILED) {
        const int number = errno;
        munmap(room, size + HUGE_PAGE_BYTES);
        errno = number;
        return NULL;
    }
    if (before > 0) {
        munmap(room, before);
    }
    munmap(start + size, HUGE_PAGE_BYTES - before);
    madvise(start, size, MADV_HUGEPAGE);
    return start;
}

void *pages_allocate(size_t size_bytes)
{
    return map_aligned(-1, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
}

void *pages_map(int fd, size_t size_bytes, int protection)
{
    void *start = map_aligned(fd, size_bytes, protection, MAP_SHARED);
    if (start != NULL) {
        madvise(start, size_bytes, MADV_DONTFORK);
        madvise(start, size_bytes, MADV_DONTDUMP);
    }
    return start;
}

void *pages_map_ring(int fd, size_t size_bytes)
{
    char *start = pages_map(fd, 2 * size_bytes, PROT_READ);
    if (start == NULL) {
        return NULL;
    }
    if (mmap(start + size_bytes, size_bytes, PROT_READ, MAP_SHARED | MAP_FIXED, fd, 0) ==
        MAP_FAILED) {
        const int number = errno;
        munmap(start, 2 * size_bytes);
        errno = number;
        return NULL;
    }
    madvise(start + size_bytes, size_bytes, MADV_DONTDUMP);
    return start;
}
