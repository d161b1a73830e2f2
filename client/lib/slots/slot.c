#include "client/lib/slots/slot.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/forkguard.h"
#include "common/util/pages.h"
#include "common/util/size.h"
#include "common/util/state_machine.h"
#include "common/util/text.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

static const state_row rows[] = {
    [SLOT_ABSENT] = {"absent", STATE_BIT(SLOT_PREPARING) | STATE_BIT(SLOT_INHERITED)},
    [SLOT_INHERITED] = {"inherited", STATE_BIT(SLOT_PREPARING)},
    [SLOT_PREPARING] = {"preparing", STATE_BIT(SLOT_FREE) | STATE_BIT(SLOT_ABSENT)},
    [SLOT_FREE] = {"free", STATE_BIT(SLOT_BUSY) | STATE_BIT(SLOT_PREPARING)},
    [SLOT_BUSY] = {"busy", STATE_BIT(SLOT_FREE) | STATE_BIT(SLOT_TAINTED)},
    [SLOT_TAINTED] = {"tainted", STATE_BIT(SLOT_SPENT)},
    [SLOT_SPENT] = {"spent", STATE_BIT(SLOT_PREPARING)},
};
static const state_machine life_cycle = {"slot", rows, COUNT_OF(rows)};

void slot_move(slot *self, slot_state to)
{
    STATE_MOVE(&life_cycle, self->state, to);
}

void slot_retain(slot *self)
{
    assert(self->users > 0);
    self->users++;
}

void slot_release(slot *self)
{
    assert(self->users > 0);
    if (--self->users == 0) {
        slot_move(self, self->state == SLOT_TAINTED ? SLOT_SPENT : SLOT_FREE);
    }
}

void slot_taint(slot *self)
{
    if (self->state != SLOT_TAINTED) {
        slot_move(self, SLOT_TAINTED);
    }
}

void slot_forget_contents(slot *self)
{
    assert(self->users > 0);
    self->contents = (slot_contents){0};
}

static bool map(slot *self, int fd, uint64_t size_bytes)
{
    self->fd = fd;
    self->size_bytes = size_bytes;
    self->bytes = pages_map(fd, size_bytes, PROT_READ | PROT_WRITE);
    self->contents = (slot_contents){0};
    self->pins = NULL;
    self->pin_tried = false;
    return self->bytes != NULL;
}

ckptd_code slot_create(slot *self, uint64_t size_bytes, ckptd_error *error)
{
    forkguard_begin();
    int fd = forkguard_end(memfd_create("ckptd-slot", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0 || ftruncate(fd, (off_t)size_bytes) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
        !map(self, fd, size_bytes)) {
        const int number = errno;
        forkguard_close(&fd);
        return error_errno(error, number, "making a slot of %s%s", text_size(size_bytes).text,
                           number == EFBIG ? " (`ulimit -f` limits slots too)" : "");
    }
    return CKPTD_OK;
}

ckptd_code slot_adopt(slot *self, int fd, ckptd_error *error)
{
    const int seals = fcntl(fd, F_GET_SEALS);
    struct stat status;
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &status) != 0 ||
        (uint64_t)status.st_size % HUGE_PAGE_BYTES != 0 ||
        !map(self, fd, (uint64_t)status.st_size)) {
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

void slot_warm(const slot *self, uint64_t offset, uint64_t size_bytes)
{
    /* Shared memory gets no huge pages by default, but since Linux 6.1 a range that holds one page
     * can be collapsed into them. That is several times quicker than faulting in small pages, and
     * it makes the daemon's mapping and the final unmapping cheap as well. */
    char *start = self->bytes + offset;
    touch(start, size_bytes, HUGE_PAGE_BYTES);
    madvise(start, size_bytes, MADV_COLLAPSE);
    if (madvise(start, size_bytes, MADV_POPULATE_WRITE) != 0) {
        touch(start, size_bytes, (uint64_t)sysconf(_SC_PAGESIZE));
    }
}

void slot_populate(const slot *self, uint64_t offset, uint64_t size_bytes)
{
    madvise(self->bytes + offset, size_bytes, MADV_POPULATE_WRITE);
}

void slot_destroy(slot *self)
{
    cuda_unpin(self->pins);
    munmap(self->bytes, self->size_bytes);
    forkguard_close(&self->fd);
}
