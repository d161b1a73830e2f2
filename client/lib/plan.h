/* Where the tensors of one save go in a slot, and copying them there. */
#ifndef CKPTD_LIB_PLAN_H
#define CKPTD_LIB_PLAN_H

#include "client/lib/cuda/staging.h"
#include "proto/base/buffer.h"
#include "proto/wire/table.h"

/* Each tensor starts on a cache line. */
#define PLAN_ALIGNMENT 64

typedef struct plan {
    table layout;
    uint64_t table_offset; /* the table follows the data */
    uint64_t table_bytes;
    ARRAY(cuda_copy) device_copies; /* without their targets */
} plan;

/* Checks the caller's tensors. Whatever the result, plan_free must follow. */
ckptd_code plan_make(const ckptd_tensor *tensors, size_t count, bool needs_data, plan *made,
                     ckptd_error *error);

uint64_t plan_slot_bytes(const plan *made);

/* Points the device copies at their places in a slot. */
void plan_aim(plan *made, char *slot_bytes);

/* Writes the table and the host tensors, on up to `threads` threads. */
void plan_copy_host(const plan *made, char *slot_bytes, unsigned threads);

void plan_free(plan *made);

#endif
