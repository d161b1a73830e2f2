#include "daemon/memory/slot_map.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/util/pages.h"
#include "common/util/text.h"

ckptd_code slot_map_check(slot_map_file *slot, ckptd_error *error)
{
    /* The seal comes first: only then is the size final, and the file surely not on a disk. */
    const int seals = fcntl(slot->fd, F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the slot is not a memfd sealed with F_SEAL_SHRINK");
    }
    struct statfs filesystem;
    struct stat status;
    if (fstatfs(slot->fd, &filesystem) != 0 || fstat(slot->fd, &status) != 0) {
        return error_errno(error, errno, "examining the slot");
    }
    if (filesystem.f_type != TMPFS_MAGIC) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "the slot must not be made with MFD_HUGETLB");
    }
    slot->size_bytes = (uint64_t)status.st_size;
    slot->filled_bytes = (uint64_t)status.st_blocks * 512;
    slot->inode = status.st_ino;
    return CKPTD_OK;
}

ckptd_code slot_map_view_map(slot_map_view *view, const slot_map_file *slot, ckptd_error *error)
{
    /* The mapping keeps its file alive, so no other can have come by the same inode. */
    if (view->bytes != NULL && view->inode == slot->inode && view->size_bytes == slot->size_bytes) {
        return CKPTD_OK;
    }
    slot_map_view_drop(view);
    const char *bytes = pages_map(slot->fd, slot->size_bytes, PROT_READ);
    if (bytes == NULL) {
        return error_errno(error, errno, "mapping a slot of %s", text_size(slot->size_bytes).text);
    }
    *view = (slot_map_view){bytes, slot->size_bytes, slot->inode};
    return CKPTD_OK;
}

void slot_map_view_drop(slot_map_view *view)
{
    if (view->bytes != NULL) {
        munmap((void *)view->bytes, view->size_bytes);
    }
    *view = (slot_map_view){0};
}
