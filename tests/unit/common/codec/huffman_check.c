#include <stdio.h>
#include <string.h>

#include "tests/unit/common/codec/kernel_check.h"
#include "tests/unit/common/codec/noise.h"

#define COUNT_MAX 5000
#define BEHIND 8

static uint8_t values[COUNT_MAX], decoded[COUNT_MAX];
static uint8_t found[2 * COUNT_MAX], expected[2 * COUNT_MAX];
static huffman_table table;

/* The definition of a stream, bit by bit. Returns its size. */
static size_t write_slowly(const huffman_code *code, const uint8_t *from, size_t count)
{
    size_t bit = 0;
    memset(expected, 0, sizeof expected);
    while (count-- > 0) {
        for (unsigned i = 0; i < code->lengths[from[count]]; i++, bit++) {
            expected[bit / 8] |= (uint8_t)((code->codes[from[count]] >> i & 1) << bit % 8);
        }
    }
    expected[bit / 8] |= (uint8_t)(1 << bit % 8);
    return bit / 8 + 1;
}

static bool check_streams(const kernels *set, const huffman_code *code, size_t count)
{
    const size_t each = (count + HUFFMAN_STREAMS - 1) / HUFFMAN_STREAMS;
    size_t sizes[HUFFMAN_STREAMS];
    uint8_t *out = found + BEHIND;
    for (size_t s = 0; s < HUFFMAN_STREAMS; out += sizes[s++]) {
        const size_t some = s + 1 < HUFFMAN_STREAMS ? each : count - s * each;
        sizes[s] = write_slowly(code, values + s * each, some);
        if (set->huffman_write(code, values + s * each, some, out) != out + sizes[s] ||
            memcmp(out, expected, sizes[s]) != 0) {
            return false;
        }
    }
    return set->huffman_read(code, &table, found + BEHIND, sizes, decoded, count) &&
           memcmp(decoded, values, count) == 0;
}

static bool check_count(const kernels *set, size_t count)
{
    uint64_t seed = count;
    uint32_t counts[HUFFMAN_VALUES] = {0};
    bool occurs[HUFFMAN_VALUES] = {false};
    bool seen[HUFFMAN_VALUES] = {false};
    for (size_t i = 0; i < count; i++) {
        const uint64_t drawn = noise_next(&seed);
        values[i] = (uint8_t)(count + (i / 100 % 9 == 8 ? drawn : (drawn & 0xff) >> (drawn >> 61)));
        counts[values[i]] += values[i] % 8 == 0 ? 1000 : 1;
        occurs[values[i]] = true;
    }
    huffman_code code;
    huffman_build(&code, counts);
    set->huffman_mark(values, count, seen);
    return memcmp(seen, occurs, sizeof seen) == 0 && check_streams(set, &code, count);
}

bool kernel_check_huffman(const kernels *set)
{
    for (size_t count = 32; count <= COUNT_MAX; count += count < 300 ? 1 : 37) {
        if (!check_count(set, count)) {
            fprintf(stderr, "%s: Huffman coding is wrong for %zu values\n", set->name, count);
            return false;
        }
    }
    return true;
}
