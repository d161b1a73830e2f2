/* Where the tensors of one save go in a slot, and copying them there. A slot holds the data, then
 * the table, then the side files. */
#ifndef CKPTD_LIB_STAGING_LAYOUT_H
#define CKPTD_LIB_STAGING_LAYOUT_H

#include "client/lib/internal/internal.h"
#include "client/lib/slots/slot_pool.h"
#include "client/lib/staging/device_waiter.h"
#include "proto/slot_table.h"

/* Each tensor starts on a cache line. */
#define LAYOUT_ALIGNMENT 64

typedef struct save_layout {
    table table;
    uint64_t data_bytes;
    uint64_t table_bytes;
    copy_list from_host;
    copy_list from_devices;
    copy_list deferred_on_host; /* once layout_defer has moved them here */
    const ckptd_file *files;    /* the caller's */
    size_t file_count;
    uint64_t resident_bytes;       /* of the table and the side files */
    const save_supplier *supplier; /* if not NULL, all data comes from it */
} save_layout;

/* Checks the caller's tensors. Whatever the result, layout_free must follow. */
ckptd_code layout_make(const ckptd_tensor *tensors, size_t count, bool needs_data, uint32_t ranks,
                       save_layout *layout, ckptd_error *error);
ckptd_code layout_add_files(save_layout *layout, const ckptd_file *files, size_t count,
                            ckptd_error *error);

/* Writes the table and the side files, for data that starts at data_offset in the slot. The table's
 * offsets count from the slot's start from then on. */
void layout_write_resident(save_layout *layout, uint64_t data_offset, char *target);

/* Checks the size, with `extra_bytes` to come, and what can be checked of the device tensors
 * without copying. If there are any, it starts the waiter. */
ckptd_code layout_check(const save_layout *layout, uint64_t extra_bytes, device_waiter *devices,
                        ckptd_error *error);

/* What to ask of the slot pool: so many slots that hold it, pinned for this device or for none. */
slot_request layout_slot_request(const save_layout *layout, uint64_t extra_bytes, unsigned slots);
int layout_first_device(const save_layout *layout);

/* Takes the deferred tensors out of what layout_copy copies. *paced is NULL if none of them is on a
 * device. */
ckptd_code layout_defer(save_layout *layout, const copy_range *all, cuda_stager *stager,
                        const cuda_pins *pins, cuda_paced_copy **paced, ckptd_error *error);

/* Starts the range's device copies, and then makes its host copies on up to `threads` threads.
 * *batch is NULL if there were none of the first kind. It may be set on failure too. */
ckptd_code layout_copy(const save_layout *layout, const copy_range *range, cuda_stager *stager,
                       const cuda_pins *pins, unsigned threads, cuda_batch **batch,
                       ckptd_error *error);

void layout_free(save_layout *layout);

#endif
