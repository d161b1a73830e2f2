#include "client/lib/cuda/paced_copy.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/cuda/runtime.h"
#include "common/util/error.h"
#include "common/util/size.h"

/* However small a copy is, it takes the engine about as long as one of this size. */
#define LEAST_COST_BYTES (MIB / 16)

struct cuda_pacer {
    cuda_stager *stager;
    const cuda_pins *pins;
    cuda_copy *rest; /* each shrinks as it is queued */
    cuda_copy *piece;
    size_t count;
    uint64_t left_bytes;
    size_t next[CUDA_MAX_DEVICES]; /* `count` for a device that has nothing left */
    char *names;
};

static bool take_list(cuda_pacer *pacer, const cuda_copy *copies)
{
    size_t name_bytes = 1;
    for (size_t i = 0; i < pacer->count; i++) {
        name_bytes += strlen(copies[i].name) + 1;
    }
    pacer->rest = calloc(pacer->count + 1, sizeof *copies);
    pacer->piece = calloc(pacer->count + 1, sizeof *copies);
    pacer->names = malloc(name_bytes);
    if (pacer->rest == NULL || pacer->piece == NULL || pacer->names == NULL) {
        return false;
    }
    for (size_t device = 0; device < CUDA_MAX_DEVICES; device++) {
        pacer->next[device] = pacer->count;
    }
    char *name = pacer->names;
    for (size_t i = 0; i < pacer->count; i++) {
        pacer->rest[i] = copies[i];
        pacer->rest[i].name = name;
        name = stpcpy(name, copies[i].name) + 1;
        pacer->left_bytes += copies[i].size_bytes;
        pacer->next[copies[i].device] = size_min(pacer->next[copies[i].device], i);
    }
    return true;
}

ckptd_code cuda_pacer_create(cuda_stager *stager, const cuda_pins *pins, const cuda_copy *copies,
                             size_t count, cuda_pacer **pacer, ckptd_error *error)
{
    *pacer = NULL;
    TRY(cuda_stage_follow(stager, copies, count, error));
    cuda_pacer *made = malloc(sizeof *made);
    if (made == NULL) {
        return error_no_memory(error);
    }
    *made = (cuda_pacer){.stager = stager, .pins = pins, .count = count};
    if (!take_list(made, copies)) {
        cuda_pacer_free(made);
        return error_no_memory(error);
    }
    *pacer = made;
    return CKPTD_OK;
}

/* Moves up to `room_bytes` of one device's copies to `parts`, and counts them. */
static size_t take_piece(cuda_pacer *pacer, int device, uint64_t room_bytes, cuda_copy *parts)
{
    size_t count = 0;
    size_t *next = &pacer->next[device];
    while (*next < pacer->count && room_bytes > 0) {
        cuda_copy *rest = &pacer->rest[*next];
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
        pacer->left_bytes -= size_bytes;
        room_bytes -= size_min(room_bytes, size_max(size_bytes, LEAST_COST_BYTES));
    }
    return count;
}

ckptd_code cuda_pacer_step(cuda_pacer *pacer, bool all_at_once, ckptd_error *error)
{
    size_t count = 0;
    for (int device = 0; device < CUDA_MAX_DEVICES; device++) {
        count += take_piece(pacer, device, all_at_once ? UINT64_MAX : CUDA_PIECE_BYTES,
                            pacer->piece + count);
    }
    return cuda_stage_run(pacer->stager, pacer->pins, pacer->piece, count, error);
}

bool cuda_pacer_is_done(const cuda_pacer *pacer)
{
    return pacer->left_bytes == 0;
}

void cuda_pacer_free(cuda_pacer *pacer)
{
    if (pacer != NULL) {
        free(pacer->rest);
        free(pacer->piece);
        free(pacer->names);
        free(pacer);
    }
}
