/* Where the tensors of one save go in a slot, and copying them there. A slot holds the data, then
 * the table, then the side files. */
#ifndef CKPTD_LIB_STAGING_LAYOUT_H
#define CKPTD_LIB_STAGING_LAYOUT_H

#include "client/lib/cuda/paced_copy.h"
#include "client/lib/internal/internal.h"
#include "client/lib/staging/copy_list.h"
#include "proto/slot_table.h"

/* Each tensor starts on a cache line. */
#define LAYOUT_ALIGNMENT 64

typedef struct plan {
    table layout;
    uint64_t data_bytes;
    uint64_t table_bytes;
    copy_list from_host;
    copy_list from_devices;
    copy_list later_from_host; /* once layout_defer has moved them here */
    const ckptd_file *files;   /* the caller's */
    size_t file_count;
    uint64_t resident_bytes;       /* of the table and the side files */
    const save_supplier *supplier; /* if not NULL, all data comes from it */
} plan;

/* Checks the caller's tensors. Whatever the result, layout_free must follow. */
ckptd_code layout_make(const ckptd_tensor *tensors, size_t count, bool needs_data, uint32_t ranks,
                       plan *made, ckptd_error *error);
ckptd_code layout_add_files(plan *made, const ckptd_file *files, size_t count, ckptd_error *error);

/* Writes the table and the side files. */
void layout_write_resident(const plan *made, char *target);

/* Checks what can be checked of the device tensors without copying. */
ckptd_code layout_check_devices(const plan *made, cuda_stager *stager, ckptd_error *error);

/* Takes the deferred tensors out of what layout_copy copies. *pacer is NULL if none of them is on a
 * device. */
ckptd_code layout_defer(plan *made, const copy_range *all, cuda_stager *stager,
                        const cuda_pins *pins, cuda_pacer **pacer, ckptd_error *error);

/* Starts the range's device copies, and then makes its host copies on up to `threads` threads.
 * *copies is NULL if there were none of the first kind. It may be set on failure too. */
ckptd_code layout_copy(const plan *made, const copy_range *range, cuda_stager *stager,
                       const cuda_pins *pins, unsigned threads, cuda_batch **copies,
                       ckptd_error *error);

void layout_free(plan *made);

#endif
