#include "client/lib/slots/slot.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/forkguard.h"
#include "common/util/pages.h"
#include "common/util/text.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

static bool map(slot *place, int fd, uint64_t size_bytes)
{
    place->fd = fd;
    place->size_bytes = size_bytes;
    place->bytes = pages_map(fd, size_bytes, PROT_READ | PROT_WRITE);
    place->held = (slot_contents){0};
    place->pins = NULL;
    place->populated = place->pin_tried = place->tainted = false;
    return place->bytes != NULL;
}

ckptd_code slot_create(slot *place, uint64_t size_bytes, ckptd_error *error)
{
    forkguard_begin();
    int fd = forkguard_end(memfd_create("ckptd-slot", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0 || ftruncate(fd, (off_t)size_bytes) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
        !map(place, fd, size_bytes)) {
        const int number = errno;
        forkguard_close(&fd);
        return error_errno(error, number, "making a slot of %s%s", text_size(size_bytes).text,
                           number == EFBIG ? " (`ulimit -f` limits slots too)" : "");
    }
    return CKPTD_OK;
}

ckptd_code slot_adopt(slot *place, int fd, ckptd_error *error)
{
    const int seals = fcntl(fd, F_GET_SEALS);
    struct stat status;
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &status) != 0 ||
        (uint64_t)status.st_size % HUGE_PAGE_BYTES != 0 ||
        !map(place, fd, (uint64_t)status.st_size)) {
        forkguard_close(&fd);
        return error_set(error, CKPTD_ERR_PROTOCOL, "the last trainer's slot cannot be used");
    }
    return CKPTD_OK;
}

static void touch(volatile char *start, uint64_t size_bytes, uint64_t stride_bytes)
{
    for (uint64_t at = 0; at < size_bytes; at += stride_bytes) {
        start[at] = 0;
    }
}

void slot_warm(const slot *place, uint64_t offset, uint64_t size_bytes)
{
    /* Shared memory gets no huge pages by default, but since Linux 6.1 a range that holds one page
     * can be collapsed into them. That is several times quicker than faulting in small pages, and
     * it makes the daemon's mapping and the final unmapping cheap as well. */
    char *start = place->bytes + offset;
    touch(start, size_bytes, HUGE_PAGE_BYTES);
    madvise(start, size_bytes, MADV_COLLAPSE);
    if (madvise(start, size_bytes, MADV_POPULATE_WRITE) != 0) {
        touch(start, size_bytes, (uint64_t)sysconf(_SC_PAGESIZE));
    }
}

void slot_populate(const slot *place, uint64_t offset, uint64_t size_bytes)
{
    madvise(place->bytes + offset, size_bytes, MADV_POPULATE_WRITE);
}

void slot_destroy(slot *place)
{
    cuda_unpin(place->pins);
    munmap(place->bytes, place->size_bytes);
    forkguard_close(&place->fd);
}
