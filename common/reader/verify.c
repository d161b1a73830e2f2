/* Each pack is one task. It is read once, in order: every chunk is decoded and checked against its
 * hash, and all bytes, padding too, against the pack's. Damage is kept for the end, and any other
 * failure stops all tasks. */
#include "common/reader/verify.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

typedef struct pack_check {
    const chunk_read *first;
    size_t count;
    char *damage; /* the message; owned */
} pack_check;

typedef struct verifier {
    const read_pool_input *from;
    pack_check *checks; /* by pack */
} verifier;

/* Hashes [from, to) of a pack. A range no longer than a chunk is left in worker->stored. */
static ckptd_code hash_range(read_worker *worker, uint32_t pack, uint64_t from, uint64_t to,
                             hash_stream *stream, ckptd_error *error)
{
    assert(from <= to);
    while (from < to) {
        const size_t size_bytes = size_min(to - from, READ_POOL_BUFFER_BYTES);
        TRY(read_worker_read(worker, pack, from, size_bytes, error));
        hash_update(stream, worker->stored, size_bytes);
        from += size_bytes;
    }
    return CKPTD_OK;
}

static ckptd_code check_bytes(const verifier *self, read_worker *worker, uint32_t pack,
                              ckptd_error *error)
{
    const pack_check *check = &self->checks[pack];
    const stored_pack *listed = &self->from->index->packs.items[pack];
    hash_stream stream;
    hash_start(&stream);
    uint64_t done = 0;
    for (size_t i = 0; i < check->count; i++) {
        const chunk_place *chunk = check->first[i].chunk;
        TRY(hash_range(worker, pack, done, chunk->offset, &stream, error));
        done = chunk->offset + chunk->stored_bytes;
        TRY(hash_range(worker, pack, chunk->offset, done, &stream, error));
        TRY(read_worker_decode(worker, &check->first[i], worker->stored, worker->scratch, error));
    }
    TRY(hash_range(worker, pack, done, listed->record.size_bytes, &stream, error));
    if (hash_equal(hash_digest(&stream), listed->record.hash)) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_DAMAGED,
                     "%s is damaged: its hash is wrong, though every tensor in it still decodes",
                     store_path_of(self->from->checkpoint, listed->name).text);
}

static ckptd_code check_pack(void *context, read_worker *worker, size_t pack, ckptd_error *error)
{
    const verifier *self = context;
    const ckptd_code code = check_bytes(self, worker, (uint32_t)pack, error);
    if (code != CKPTD_ERR_DAMAGED) {
        return code;
    }
    read_worker_note_failure(worker, error);
    self->checks[pack].damage = strdup(error->message);
    return self->checks[pack].damage != NULL ? CKPTD_OK : code;
}

static ckptd_code check_all(verifier *self, const read_plan *plan, ckptd_error *error)
{
    for (size_t i = plan->count; i-- > 0;) {
        pack_check *check = &self->checks[plan->items[i].chunk->pack];
        check->first = &plan->items[i];
        check->count++;
    }
    const size_t count = self->from->index->packs.count;
    TRY(read_pool_run(self->from, count, plan->raw_bytes, check_pack, self, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; i < count; i++) {
        const char *damage = self->checks[i].damage;
        if (damage != NULL && code == CKPTD_OK) {
            code = error_set(error, CKPTD_ERR_DAMAGED, "%s", damage);
        } else if (damage != NULL) {
            error_format_suffix(error, "; %s", damage);
        }
    }
    return code;
}

ckptd_code verify_packs(const read_pool_input *from, ckptd_error *error)
{
    const size_t count = from->index->packs.count;
    verifier self = {from, calloc(count + 1, sizeof *self.checks)};
    if (self.checks == NULL) {
        return error_no_memory(error);
    }
    read_plan plan;
    ckptd_code code = read_plan_for_all(from->index, &plan, error);
    if (code == CKPTD_OK) {
        code = check_all(&self, &plan, error);
    }
    for (size_t i = 0; i < count; i++) {
        free(self.checks[i].damage);
    }
    free(self.checks);
    free(plan.items);
    return code;
}
