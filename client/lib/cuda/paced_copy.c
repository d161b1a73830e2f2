#include "client/lib/cuda/paced_copy.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/cuda/runtime.h"
#include "common/util/error.h"
#include "common/util/size.h"

/* However small a copy is, it takes the engine about as long as one of this size. */
#define LEAST_COST_BYTES (MIB / 16)

struct cuda_paced_copy {
    cuda_stager *stager;
    const cuda_pins *pins;
    cuda_copy *rest; /* each shrinks as it is queued */
    cuda_copy *piece;
    size_t count;
    uint64_t left_bytes;
    size_t next[CUDA_MAX_DEVICES]; /* `count` for a device that has nothing left */
    char *names;
};

static bool take_list(cuda_paced_copy *paced, const cuda_copy *copies)
{
    size_t name_bytes = 1;
    for (size_t i = 0; i < paced->count; i++) {
        name_bytes += strlen(copies[i].name) + 1;
    }
    paced->rest = calloc(paced->count + 1, sizeof *copies);
    paced->piece = calloc(paced->count + 1, sizeof *copies);
    paced->names = malloc(name_bytes);
    if (paced->rest == NULL || paced->piece == NULL || paced->names == NULL) {
        return false;
    }
    for (size_t device = 0; device < CUDA_MAX_DEVICES; device++) {
        paced->next[device] = paced->count;
    }
    char *name = paced->names;
    for (size_t i = 0; i < paced->count; i++) {
        paced->rest[i] = copies[i];
        paced->rest[i].name = name;
        name = stpcpy(name, copies[i].name) + 1;
        paced->left_bytes += copies[i].size_bytes;
        paced->next[copies[i].device] = size_min(paced->next[copies[i].device], i);
    }
    return true;
}

ckptd_code cuda_paced_copy_create(cuda_stager *stager, const cuda_pins *pins,
                                  const cuda_copy *copies, size_t count, cuda_paced_copy **paced,
                                  ckptd_error *error)
{
    *paced = NULL;
    TRY(cuda_stage_follow(stager, copies, count, error));
    cuda_paced_copy *made = malloc(sizeof *made);
    if (made == NULL) {
        return error_no_memory(error);
    }
    *made = (cuda_paced_copy){.stager = stager, .pins = pins, .count = count};
    if (!take_list(made, copies)) {
        cuda_paced_copy_free(made);
        return error_no_memory(error);
    }
    *paced = made;
    return CKPTD_OK;
}

/* Moves up to `room_bytes` of one device's copies to `parts`, and counts them. */
static size_t take_piece(cuda_paced_copy *paced, int device, uint64_t room_bytes, cuda_copy *parts)
{
    size_t count = 0;
    size_t *next = &paced->next[device];
    while (*next < paced->count && room_bytes > 0) {
        cuda_copy *rest = &paced->rest[*next];
        if (rest->device != device || rest->size_bytes == 0) {
            ++*next;
            continue;
        }
        const uint64_t size_bytes = size_min(rest->size_bytes, room_bytes);
        parts[count] = *rest;
        parts[count++].size_bytes = size_bytes;
        rest->source = (const char *)rest->source + size_bytes;
        rest->target = (char *)rest->target + size_bytes;
        rest->size_bytes -= size_bytes;
        paced->left_bytes -= size_bytes;
        room_bytes -= size_min(room_bytes, size_max(size_bytes, LEAST_COST_BYTES));
    }
    return count;
}

ckptd_code cuda_paced_copy_step(cuda_paced_copy *paced, bool all_at_once, ckptd_error *error)
{
    size_t count = 0;
    for (int device = 0; device < CUDA_MAX_DEVICES; device++) {
        count += take_piece(paced, device, all_at_once ? UINT64_MAX : CUDA_PIECE_BYTES,
                            paced->piece + count);
    }
    return cuda_stage_run(paced->stager, paced->pins, paced->piece, count, error);
}

bool cuda_paced_copy_is_done(const cuda_paced_copy *paced)
{
    return paced->left_bytes == 0;
}

void cuda_paced_copy_free(cuda_paced_copy *paced)
{
    if (paced != NULL) {
        free(paced->rest);
        free(paced->piece);
        free(paced->names);
        free(paced);
    }
}
