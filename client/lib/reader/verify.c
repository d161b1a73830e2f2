/* ckptd_reader_verify. Opening the reader has checked the manifest and the index; this checks the
 * packs, and goes on past a damaged one so as to name them all. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/base/abi.h"
#include "client/lib/reader/read_pool.h"

typedef struct pack_check {
    const piece *first;
    size_t count;
    char *damage;
} pack_check;

/* Hashes [from, to) of a pack. A range no longer than a chunk is left in own->stored. */
static ckptd_code hash_range(hand *own, uint32_t pack, uint64_t from, uint64_t to,
                             hash_stream *stream, ckptd_error *error)
{
    while (from < to) {
        const size_t size_bytes = size_min(to - from, HAND_READ_BYTES);
        TRY(hand_read(own, pack, from, size_bytes, error));
        hash_update(stream, own->stored, size_bytes);
        from += size_bytes;
    }
    return CKPTD_OK;
}

static ckptd_code check_bytes(const pack_check *check, hand *own, uint32_t pack, ckptd_error *error)
{
    const stored_pack *which = &own->reader->index.packs.items[pack];
    const file_record *record = &which->record;
    hash_stream stream;
    hash_start(&stream);
    uint64_t done = 0;
    for (size_t i = 0; i < check->count; i++) {
        const chunk_place *chunk = check->first[i].chunk;
        TRY(hash_range(own, pack, done, chunk->offset, &stream, error));
        done = chunk->offset + chunk->stored_bytes;
        TRY(hash_range(own, pack, chunk->offset, done, &stream, error));
        TRY(hand_decode(own, &check->first[i], own->stored, own->scratch, error));
    }
    TRY(hash_range(own, pack, done, record->size_bytes, &stream, error));
    if (hash_equal(hash_digest(&stream), record->hash)) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_DAMAGED,
                     "%s/%s is damaged: its hash is wrong, though every tensor in it still decodes",
                     own->reader->checkpoint.path, name_pack(which->rank, which->number).text);
}

static ckptd_code check_pack(void *context, hand *own, size_t pack, ckptd_error *error)
{
    pack_check *check = (pack_check *)context + pack;
    const ckptd_code code = check_bytes(check, own, (uint32_t)pack, error);
    if (code != CKPTD_ERR_DAMAGED) {
        return code;
    }
    check->damage = strdup(error->message);
    return check->damage != NULL ? CKPTD_OK : code;
}

static ckptd_code check_packs(const ckptd_reader *reader, const piece_list *pieces,
                              pack_check *checks, ckptd_error *error)
{
    for (size_t i = pieces->count; i-- > 0;) {
        pack_check *check = &checks[pieces->items[i].chunk->pack];
        check->first = &pieces->items[i];
        check->count++;
    }
    const size_t count = reader->index.packs.count;
    TRY(read_pool_run(reader, count, pieces->raw_bytes, check_pack, checks, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; i < count; i++) {
        if (checks[i].damage != NULL) {
            code = code == CKPTD_OK ? error_set(error, CKPTD_ERR_DAMAGED, "%s", checks[i].damage)
                                    : error_suffix(error, "; %s", checks[i].damage);
        }
    }
    return code == CKPTD_OK ? CKPTD_OK : reader_explain(reader, error);
}

ckptd_code ckptd_reader_verify(ckptd_reader *reader, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(reader_check(reader, error));
    pack_check *checks = calloc(reader->index.packs.count + 1, sizeof *checks);
    if (checks == NULL) {
        return error_no_memory(error);
    }
    piece_list pieces;
    ckptd_code code = read_plan_for_all(&reader->index, &pieces, error);
    if (code == CKPTD_OK) {
        code = check_packs(reader, &pieces, checks, error);
    }
    for (size_t i = 0; i < reader->index.packs.count; i++) {
        free(checks[i].damage);
    }
    free(checks);
    free(pieces.items);
    return code;
}
