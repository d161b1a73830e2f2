#include "daemon/session/staged_data.h"

#include <assert.h>
#include <errno.h>
#include <sys/mman.h>

#include "common/util/pages.h"
#include "common/util/text.h"

ckptd_code staged_data_open(job *work, slot_map_view *view, staged_data *opened, ckptd_error *error)
{
    const save_request *save = &work->request.save;
    const slot_map_file *slot = &work->request.slot;
    *opened = (staged_data){.ring_bytes = save->ring_bytes};
    TRY(slot_map_view_map(view, slot, error));
    table *layout = &opened->layout;
    TRY(slot_table_read(view->bytes + save->table_offset, save->table_bytes,
                        work->progress.window.data_bytes, save->meta.ranks, layout, error));
    const uint64_t read_bytes = save->ring_bytes > 0 ? save->ring_bytes : layout->raw_bytes;
    if (read_bytes > slot->filled_bytes + MESSAGE_FREE_SLOT_BYTES) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the table lists %s, but only %s of the slot were ever written",
                         text_size(read_bytes).text, text_size(slot->filled_bytes).text);
    }
    atomic_store(&work->progress.total_bytes, layout->raw_bytes);

    assert(save->file_count <= COUNT_OF(opened->files));
    const char *next_file = view->bytes + save->table_offset + save->table_bytes;
    for (size_t i = 0; i < save->file_count; i++) {
        opened->files[i] = save->files[i];
        opened->files[i].data = next_file;
        next_file += save->files[i].size_bytes;
    }
    opened->data = view->bytes;
    if (save->ring_bytes > 0) {
        opened->data = opened->ring = pages_map_ring(slot->fd, save->ring_bytes);
    }
    return opened->data != NULL ? CKPTD_OK : error_errno(error, errno, "mapping the slot's ring");
}

void staged_data_close(staged_data *opened)
{
    if (opened->ring != NULL) {
        munmap(opened->ring, 2 * opened->ring_bytes);
    }
    slot_table_free(&opened->layout);
}
