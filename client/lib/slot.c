#include "client/lib/slot.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/base/forkguard.h"
#include "proto/base/pages.h"
#include "proto/base/text.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

ckptd_code slot_create(slot *place, uint64_t size_bytes, ckptd_error *error)
{
    forkguard_begin();
    int fd = forkguard_end(memfd_create("ckptd-slot", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    char *bytes = NULL;
    if (fd < 0 || ftruncate(fd, (off_t)size_bytes) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
        (bytes = pages_map(fd, size_bytes, PROT_READ | PROT_WRITE)) == NULL) {
        const int number = errno;
        forkguard_close(&fd);
        return error_errno(error, number, "making a slot of %s%s", text_size(size_bytes).text,
                           number == EFBIG ? " (`ulimit -f` limits slots too)" : "");
    }
    place->fd = fd;
    place->bytes = bytes;
    place->size_bytes = size_bytes;
    place->pins = NULL;
    place->pin_tried = place->tainted = false;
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

void slot_destroy(slot *place)
{
    cuda_unpin(place->pins);
    munmap(place->bytes, place->size_bytes);
    forkguard_close(&place->fd);
}
