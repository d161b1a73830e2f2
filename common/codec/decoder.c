/* A chunk is decoded a block at a time: each plane is expanded into scratch memory, or used where
 * it lies if it is raw, and the planes are then merged, hashed and written out tile by tile.
 *
 * The stored bytes are untrusted. Every read of them goes through `take`, which checks that they
 * are there, and every plane must expand to exactly its size. What passes those checks and is still
 * wrong fails the hash at the end, by when `raw` has been overwritten. */
#include <assert.h>
#include <inttypes.h>
#include <lz4.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "common/codec/block.h"
#include "common/codec/copy.h"
#include "common/codec/huffman/bits.h"
#include "common/codec/literals.h"
#include "common/codec/simd/kernels.h"
#include "common/util/error.h"

#define damaged(error, ...) error_set(error, CKPTD_ERR_DAMAGED, __VA_ARGS__)

struct chunk_decoder {
    _Alignas(64) uint8_t tile[TILE_BYTES];
    plane_buffer planes;
    huffman_table table;
    hash_stream hash;
    const kernels *kernels;
    ZSTD_DCtx *zstd;
};

/* The stored bytes that have not been read yet. */
typedef struct input {
    const uint8_t *next;
    size_t left;
    size_t buffered;            /* those of them that lie at `next` */
    const chunk_source *source; /* of the others */
} input;

chunk_decoder *chunk_decoder_create(void)
{
    chunk_decoder *decoder = aligned_alloc(_Alignof(chunk_decoder), sizeof(*decoder));
    if (decoder == NULL) {
        return NULL;
    }
    decoder->kernels = kernels_best();
    decoder->zstd = ZSTD_createDCtx();
    if (decoder->zstd == NULL) {
        free(decoder);
        return NULL;
    }
    return decoder;
}

void chunk_decoder_free(chunk_decoder *decoder)
{
    if (decoder != NULL) {
        ZSTD_freeDCtx(decoder->zstd);
        free(decoder);
    }
}

/* Buffers at least `needed` more bytes. Those that were taken stay where they are. */
static ckptd_code fetch(input *in, size_t needed, ckptd_error *error)
{
    const chunk_source *from = in->source;
    const size_t unfetched = in->left - in->buffered;
    assert(from != NULL && needed <= unfetched);
    const size_t size = size_min(size_max(needed, from->piece_bytes), unfetched);
    uint8_t *end = from->buffer + (in->next - from->buffer) + in->buffered;
    TRY(from->read(from->context, end, size, from->stored_size - unfetched, error));
    in->buffered += size;
    return CKPTD_OK;
}

/* Keeps to the start of the buffer, which is in the cache. */
static void compact_buffer(input *in)
{
    if (in->source != NULL) {
        in->next = memmove(in->source->buffer, in->next, in->buffered);
    }
}

static ckptd_code take(input *in, size_t size, const uint8_t **bytes, ckptd_error *error)
{
    *bytes = in->next;
    if (size > in->left) {
        return damaged(error, "the stored bytes end early");
    }
    if (size > in->buffered) {
        TRY(fetch(in, size - in->buffered, error));
    }
    in->next += size;
    in->buffered -= size;
    in->left -= size;
    return CKPTD_OK;
}

static bool expand_lz4(const uint8_t *coded, size_t size, uint8_t *plane, size_t count)
{
    return LZ4_decompress_safe((const char *)coded, (char *)plane, (int)size, (int)count) ==
           (int)count;
}

/* Left to itself, libzstd would also take several frames, skippable ones and retired formats. */
static bool expand_zstd(chunk_decoder *decoder, const uint8_t *coded, size_t size, uint8_t *plane,
                        size_t count)
{
    if (literals_decode(decoder->kernels, &decoder->table, coded, size, plane, count)) {
        return true;
    }
    return size >= sizeof(uint32_t) &&
           bits_get_bytes(coded, sizeof(uint32_t)) == ZSTD_MAGICNUMBER &&
           ZSTD_findFrameCompressedSize(coded, size) == size &&
           ZSTD_decompressDCtx(decoder->zstd, plane, count, coded, size) == count;
}

static ckptd_code expand_plane(chunk_decoder *decoder, input *in, plane_method method,
                               uint8_t *plane, size_t count, ckptd_error *error)
{
    assert(plane_has_length(method));
    const uint8_t *bytes = NULL;
    TRY(take(in, PLANE_LENGTH_BYTES, &bytes, error));
    const size_t size = bits_get_bytes(bytes, PLANE_LENGTH_BYTES);
    TRY(take(in, size, &bytes, error));
    if (method == PLANE_LZ4 && !expand_lz4(bytes, size, plane, count)) {
        return damaged(error, "a plane's LZ4 data does not decode to %zu bytes", count);
    }
    if (method == PLANE_ZSTD && !expand_zstd(decoder, bytes, size, plane, count)) {
        return damaged(error, "a plane's zstd data does not decode to %zu bytes", count);
    }
    return CKPTD_OK;
}

/* Points `plane` at the next plane's bytes: in the input if they are raw, else in `scratch`. */
static ckptd_code read_plane(chunk_decoder *decoder, input *in, size_t count, uint8_t *scratch,
                             const uint8_t **plane, ckptd_error *error)
{
    const uint8_t *byte = NULL;
    TRY(take(in, 1, &byte, error));
    const plane_method method = *byte;
    *plane = scratch;
    switch (method) {
    case PLANE_RAW:
        return take(in, count, plane, error);
    case PLANE_CONSTANT:
        TRY(take(in, 1, &byte, error));
        memset(scratch, *byte, count);
        return CKPTD_OK;
    case PLANE_LZ4:
    case PLANE_ZSTD:
        return expand_plane(decoder, in, method, scratch, count, error);
    }
    return damaged(error, "a plane has the unknown method %u", (unsigned)method);
}

static ckptd_code parse_tag(uint8_t tag, size_t size, planes_layout *layout, ckptd_error *error)
{
    const size_t width = tag & ~(unsigned)BLOCK_ROTATED;
    const bool rotated = (tag & BLOCK_ROTATED) != 0;
    if (width != 2 && width != 4 && width != 8 && (width != 1 || rotated)) {
        return damaged(error, "the tag 0x%02x is unknown", tag);
    }
    if (size % width != 0) {
        return damaged(error, "%zu bytes cannot be split into %zu planes", size, width);
    }
    *layout = (planes_layout){width, rotated};
    return CKPTD_OK;
}

/* Merges and hashes the planes in the cache, so that `raw` is written without being read. */
static void merge_block(chunk_decoder *decoder, planes_layout layout, const uint8_t *planes[],
                        uint8_t *raw, size_t size)
{
    assert(size <= BLOCK_BYTES && size % layout.width == 0);
    const kernels *set = decoder->kernels;
    copy_fn *copy = size < COPY_STREAMING_MIN_BYTES ? copy_streaming_portable : set->copy_streaming;
    for (size_t at = 0; at < size; at += TILE_BYTES) {
        const size_t tile_size = size_min(TILE_BYTES, size - at);
        const size_t count = tile_size / layout.width;
        set->merge(layout, planes, decoder->tile, 0, count);
        for (size_t p = 0; p < layout.width; p++) {
            planes[p] += count;
        }
        copy(raw + at, decoder->tile, tile_size);
        set->hash_update(&decoder->hash, decoder->tile, tile_size);
    }
    copy_settle();
}

static ckptd_code decode_block(chunk_decoder *decoder, input *in, uint8_t *raw, size_t size,
                               ckptd_error *error)
{
    const uint8_t *tag = NULL;
    const uint8_t *planes[PLANES_MAX];
    planes_layout layout = {.width = 1};
    TRY(take(in, 1, &tag, error));
    if (*tag == BLOCK_VERBATIM) {
        TRY(take(in, size, &planes[0], error));
    } else {
        TRY(parse_tag(*tag, size, &layout, error));
        for (size_t p = 0; p < layout.width; p++) {
            uint8_t *scratch = plane_buffer_at(&decoder->planes, layout.width, p);
            TRY(read_plane(decoder, in, size / layout.width, scratch, &planes[p], error));
        }
    }
    merge_block(decoder, layout, planes, raw, size);
    return CKPTD_OK;
}

static ckptd_code decode(chunk_decoder *decoder, input in, void *raw, size_t raw_size, hash128 hash,
                         ckptd_error *error)
{
    if (raw_size == 0 || raw_size > CHUNK_BYTES) {
        return damaged(error, "a chunk holds 1 to %" PRIu64 " bytes, not %zu", CHUNK_BYTES,
                       raw_size);
    }
    hash_start(&decoder->hash);
    for (size_t at = 0; at < raw_size; at += BLOCK_BYTES) {
        const size_t size = size_min(BLOCK_BYTES, raw_size - at);
        compact_buffer(&in);
        if (decode_block(decoder, &in, (uint8_t *)raw + at, size, error) != CKPTD_OK) {
            return error_prefix(error, "block %zu", (size_t)(at / BLOCK_BYTES));
        }
    }
    if (in.left != 0) {
        return damaged(error, "%zu stored bytes follow the last block", in.left);
    }
    const hash128 found = hash_digest(&decoder->hash);
    if (!hash_equal(found, hash)) {
        return damaged(error, "the checksum is %s, but %s was recorded", hash_to_text(found).text,
                       hash_to_text(hash).text);
    }
    return CKPTD_OK;
}

ckptd_code chunk_decode(chunk_decoder *decoder, const void *stored, size_t stored_size, void *raw,
                        size_t raw_size, hash128 hash, ckptd_error *error)
{
    const input in = {.next = stored, .left = stored_size, .buffered = stored_size};
    return decode(decoder, in, raw, raw_size, hash, error);
}

ckptd_code chunk_decode_from(chunk_decoder *decoder, const chunk_source *source, void *raw,
                             size_t raw_size, hash128 hash, ckptd_error *error)
{
    const input in = {.next = source->buffer, .left = source->stored_size, .source = source};
    return decode(decoder, in, raw, raw_size, hash, error);
}
