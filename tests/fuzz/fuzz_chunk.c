/* The input is a raw size in four bytes, and then a stored chunk. It is also encoded as raw bytes,
 * with the dtype and codec that the size picks. */
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "common/codec/block.h"
#include "common/codec/entropy.h"
#include "common/codec/literals.h"
#include "tests/fuzz/harness.h"
#include "tests/unit/common/codec/in_pieces.h"

/* Enough for whole blocks and a last one. More would only be slower. */
#define MAX_RAW_BYTES (2 * BLOCK_BYTES + TILE_BYTES)

enum { DTYPES = CKPTD_FLOAT4_E2M1FN_X2 + 1, CODECS = CKPTD_CODEC_NONE + 1 };

static chunk_encoder *encoder;
static chunk_decoder *decoder;

static ckptd_code checked(ckptd_code code, const uint8_t *raw, size_t raw_size, hash128 hash)
{
    REQUIRE(harness_heap_peak_bytes() == 0);
    if (code == CKPTD_OK) {
        REQUIRE(hash_equal(hash_bytes(raw, raw_size), hash));
    } else {
        harness_check_refusal(code);
        REQUIRE(code == CKPTD_ERR_DAMAGED);
    }
    return code;
}

/* Whole, and then in pieces. */
static ckptd_code decode(const uint8_t *stored, size_t size, uint8_t *raw, size_t raw_size,
                         hash128 hash)
{
    uint8_t *room = malloc(size + (size == 0));
    const chunk_source source = in_pieces(stored, size, raw_size % 1000, room);
    harness_mark_heap();
    const ckptd_code code =
        checked(chunk_decode(decoder, stored, size, raw, raw_size, hash, &harness_error), raw,
                raw_size, hash);
    memset(raw, 0xa5, raw_size);
    const ckptd_code again =
        chunk_decode_from(decoder, &source, raw, raw_size, hash, &harness_error);
    REQUIRE(checked(again, raw, raw_size, hash) == code);
    free(room);
    return code;
}

/* No mutation finds a hash, so a first pass with a wrong one shows what the right one is. */
static bool decode_unknown(const uint8_t *stored, size_t size, size_t raw_size)
{
    uint8_t *raw = malloc(raw_size);
    REQUIRE(raw != NULL && decode(stored, size, raw, raw_size, (hash128){0}) != CKPTD_OK);
    const bool decodes = strstr(harness_error.message, "the checksum is") != NULL;
    if (decodes) {
        const hash128 hash = hash_bytes(raw, raw_size);
        memset(raw, ~raw[0], raw_size);
        MUST(decode(stored, size, raw, raw_size, hash));
    }
    free(raw);
    return decodes;
}

static void round_trip(const uint8_t *data, size_t size, uint32_t choice)
{
    const ckptd_dtype dtype = (ckptd_dtype)(choice % DTYPES);
    size -= size % ckptd_dtype_size(dtype);
    if (size == 0 || size > CHUNK_BYTES) {
        return;
    }
    uint8_t *stored = malloc(size + CHUNK_OVERHEAD_BYTES);
    uint8_t *raw = malloc(size);
    const chunk_summary made =
        chunk_encode(encoder, (ckptd_codec)(choice / DTYPES % CODECS), dtype, data, size, stored);
    MUST(decode(stored, made.stored_size, raw, size, made.hash));
    REQUIRE(memcmp(raw, data, size) == 0);
    free(raw);
    free(stored);
}

/* A mistake that our writer and our reader share would pass a round trip, so libzstd reads the
 * frame too. After damage to one byte, it must still agree with whatever our reader takes. */
static void compare_with_libzstd(const uint8_t *data, size_t count, uint32_t damage)
{
    static huffman_table table;
    static uint8_t room[ENTROPY_ROOM_BYTES(BLOCK_BYTES)];
    static ZSTD_DCtx *zstd;
    if (count == 0 || count > BLOCK_BYTES) {
        return;
    }
    zstd = zstd != NULL ? zstd : ZSTD_createDCtx();
    const size_t size = entropy_encode(kernels_best(), data, count, room);
    uint8_t *frame = malloc(size);
    uint8_t *theirs = malloc(count);
    uint8_t *ours = malloc(count);
    REQUIRE(zstd != NULL && frame != NULL && theirs != NULL && ours != NULL);
    memcpy(frame, room, size);
    REQUIRE(ZSTD_decompressDCtx(zstd, theirs, count, frame, size) == count);
    REQUIRE(memcmp(theirs, data, count) == 0);
    frame[(damage >> 8) % size] ^= (uint8_t)damage;
    if (literals_decode(kernels_best(), &table, frame, size, ours, count)) {
        REQUIRE(ZSTD_decompressDCtx(zstd, theirs, count, frame, size) == count);
        REQUIRE(memcmp(theirs, ours, count) == 0);
    }
    free(ours);
    free(theirs);
    free(frame);
}

bool target_run(const uint8_t *data, size_t size)
{
    uint32_t head = 0;
    if (size < sizeof head) {
        return false;
    }
    memcpy(&head, data, sizeof head);
    round_trip(data + sizeof head, size - sizeof head, head);
    compare_with_libzstd(data + sizeof head, size - sizeof head, head);
    return decode_unknown(data + sizeof head, size - sizeof head, head % MAX_RAW_BYTES);
}

/* Planes of every kind: noise, one value, runs, and few values. */
static void fill(uint8_t *raw, size_t size, size_t noisy_bytes)
{
    uint32_t state = 1;
    memset(raw, 0, size);
    for (size_t i = 0; i < size && i < noisy_bytes; i++) {
        state = state * 1664525 + 1013904223;
        const uint32_t kinds[] = {state >> 24, 7, (uint32_t)i / 512, (state >> 24) & 0x83};
        raw[i] = (uint8_t)kinds[i % COUNT_OF(kinds)];
    }
}

void target_prepare(void)
{
    static const ckptd_dtype dtypes[] = {CKPTD_UINT8, CKPTD_BFLOAT16, CKPTD_FLOAT32, CKPTD_INT64};
    static const uint32_t sizes[] = {24, 4096, BLOCK_BYTES + 72};
    static uint8_t raw[MAX_RAW_BYTES];
    static uint8_t seed[MAX_RAW_BYTES];
    encoder = chunk_encoder_create();
    decoder = chunk_decoder_create();
    for (size_t s = 0; s < COUNT_OF(sizes); s++) {
        fill(raw, sizes[s], 4096);
        memcpy(seed, &sizes[s], sizeof *sizes);
        for (size_t i = 0; i < COUNT_OF(dtypes) * CODECS; i++) {
            const chunk_summary made =
                chunk_encode(encoder, (ckptd_codec)(i % CODECS), dtypes[i / CODECS], raw, sizes[s],
                             seed + sizeof *sizes);
            harness_seed(seed, sizeof *sizes + made.stored_size);
        }
    }
}
