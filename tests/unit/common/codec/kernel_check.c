#include "tests/unit/common/codec/kernel_check.h"

#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "common/util/size.h"
#include "tests/unit/common/codec/noise.h"

#define ROOM 70000
#define PLANE_ROOM 1100
#define UNTOUCHED 0xa5

static _Alignas(64) uint8_t source[ROOM], found[ROOM], expected[ROOM];

static bool failed(const kernels *set, const char *what, size_t size, size_t offset)
{
    fprintf(stderr, "%s: %s is wrong for size %zu at offset %zu\n", set->name, what, size, offset);
    return false;
}

static hash128 hash_in_pieces(const kernels *set, const uint8_t *data, size_t size, size_t piece)
{
    hash_stream stream;
    hash_start(&stream);
    for (size_t at = 0; at < size; at += piece) {
        set->hash_update(&stream, data + at, size_min(piece, size - at));
    }
    return hash_digest(&stream);
}

bool kernel_check_hash(const kernels *set)
{
    static const size_t pieces[] = {1, 63, 256, 1000, 4096, ROOM};
    noise_fill(source, ROOM, 1);
    for (size_t size = 0; size < ROOM - 64; size += size < 1100 ? 1 : size / 3) {
        const size_t offset = size % 61;
        const XXH128_hash_t reference = XXH3_128bits(source + offset, size);
        const hash128 hash = {.high = reference.high64, .low = reference.low64};
        if (!hash_equal(set->hash_bytes(source + offset, size), hash)) {
            return failed(set, "hash_bytes", size, offset);
        }
        for (size_t i = 0; i < COUNT_OF(pieces); i++) {
            if (!hash_equal(hash_in_pieces(set, source + offset, size, pieces[i]), hash)) {
                return failed(set, "hash_update", size, offset);
            }
        }
    }
    return true;
}

static uint8_t plane_byte(planes_layout layout, const uint8_t *number, size_t plane)
{
    if (!layout.rotated || plane + 2 < layout.width) {
        return number[plane];
    }
    const unsigned top = (unsigned)number[layout.width - 1] << 8 | number[layout.width - 2];
    const unsigned rotated = top << 1 | top >> 15;
    return (uint8_t)(plane + 1 == layout.width ? rotated >> 8 : rotated);
}

/* Whole buffers are compared, so a stray write fails too. */
static bool check_range(const kernels *set, planes_layout layout, size_t first, size_t count)
{
    const size_t offset = count % 7;
    const size_t room = PLANES_MAX * PLANE_ROOM;
    const uint8_t *numbers = source + offset;
    uint8_t *planes[PLANES_MAX];
    memset(found, UNTOUCHED, 2 * room);
    memset(expected, UNTOUCHED, 2 * room);
    for (size_t p = 0; p < layout.width; p++) {
        planes[p] = found + p * PLANE_ROOM;
        for (size_t i = first; i < first + count; i++) {
            expected[p * PLANE_ROOM + i] = plane_byte(layout, numbers + i * layout.width, p);
        }
    }
    set->split(layout, numbers, planes, first, first + count);
    if (memcmp(found, expected, room) != 0) {
        return failed(set, "split", count, first);
    }
    const size_t start = first * layout.width;
    memcpy(expected + room + offset + start, numbers + start, count * layout.width);
    set->merge(layout, (const uint8_t *const *)planes, found + room + offset, first, first + count);
    return memcmp(found, expected, 2 * room) == 0 || failed(set, "merge", count, first);
}

bool kernel_check_planes(const kernels *set)
{
    static const planes_layout layouts[] = {{1, false}, {2, false}, {2, true}, {4, false},
                                            {4, true},  {8, false}, {8, true}};
    noise_fill(source, ROOM, 2);
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        for (size_t count = 0; count < 1050; count += count < 200 ? 1 : 103) {
            if (!check_range(set, layouts[i], 0, count) ||
                !check_range(set, layouts[i], 37, count)) {
                fprintf(stderr, "width %zu, rotated %d\n", layouts[i].width, layouts[i].rotated);
                return false;
            }
        }
    }
    return true;
}

bool kernel_check_copy(const kernels *set)
{
    noise_fill(source, ROOM, 3);
    for (size_t size = 0; size < ROOM - 256; size += size < 200 ? 1 : size) {
        for (size_t offset = 0; offset <= 64; offset++) {
            const uint8_t *from = source + (offset * 5 + size) % 64;
            memset(found, UNTOUCHED, size + 256);
            memset(expected, UNTOUCHED, size + 256);
            memcpy(expected + offset, from, size);
            set->copy_streaming(found + offset, from, size);
            if (memcmp(found, expected, size + 256) != 0) {
                return failed(set, "copy_streaming", size, offset);
            }
        }
    }
    return true;
}
