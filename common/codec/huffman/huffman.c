/* Building a code: sort the values by count, choose lengths of at most HUFFMAN_BITS_MAX by
 * package-merge, and number the codes as zstd does. Describing it: list each value's weight, in
 * four bits or, if there are too many, coded with FSE. Parsing reads only the first of those forms,
 * and refuses weights that do not make a complete code. */
#include "common/codec/huffman/huffman.h"

#include <assert.h>

#include "common/codec/huffman/bits.h"

/* Up to this many weights may be listed as they are. More must be coded with FSE. */
#define PLAIN_WEIGHTS_MAX 128
#define CODED_WEIGHTS_MAX_BYTES 127

#define WEIGHT_KINDS (HUFFMAN_BITS_MAX + 1)
#define FSE_BITS 6
#define FSE_BITS_MIN 5
#define FSE_STATES (1U << FSE_BITS)

/* Lists the values that occur as count << 8 | value, rarest first, and returns how many. */
static size_t sort_values(const uint32_t counts[], uint32_t sorted[])
{
    size_t used = 0;
    for (uint32_t value = 0; value < HUFFMAN_VALUES; value++) {
        if (counts[value] != 0) {
            const uint32_t key = counts[value] << 8 | value;
            size_t at = used++;
            for (; at > 0 && sorted[at - 1] > key; at--) {
                sorted[at] = sorted[at - 1];
            }
            sorted[at] = key;
        }
    }
    return used;
}

/* Package-merge. Each level is the values merged, by cost, with the pairs of the level below. A
 * value's length is the number of levels at which it is among the items taken. */
static void choose_lengths(const uint32_t sorted[], size_t used, uint8_t lengths[])
{
    uint32_t costs[2][2 * HUFFMAN_VALUES];
    uint16_t values_before[HUFFMAN_BITS_MAX][2 * HUFFMAN_VALUES];
    size_t items = 0;
    for (size_t level = 0; level < HUFFMAN_BITS_MAX; level++) {
        const uint32_t *pair = costs[level % 2];
        const uint32_t *const pairs_end = pair + items / 2 * 2;
        uint16_t values = 0;
        values_before[level][0] = 0;
        for (items = 0; values < used || pair < pairs_end; items++) {
            const uint32_t pair_cost = pair < pairs_end ? pair[0] + pair[1] : UINT32_MAX;
            const bool is_value = values < used && sorted[values] >> 8 <= pair_cost;
            costs[(level + 1) % 2][items] = is_value ? sorted[values++] >> 8 : pair_cost;
            pair += is_value ? 0 : 2;
            values_before[level][items + 1] = values;
        }
    }
    size_t taken = 2 * used - 2;
    for (size_t level = HUFFMAN_BITS_MAX; level-- > 0;) {
        const size_t values = values_before[level][taken];
        for (size_t i = 0; i < values; i++) {
            lengths[sorted[i] & 0xff]++;
        }
        taken = 2 * (taken - values);
    }
}

/* Codes count up from 0, from the longest to the shortest and then by value. */
static void assign_codes(huffman_code *code)
{
    unsigned of_length[HUFFMAN_BITS_MAX + 1] = {0};
    unsigned next[HUFFMAN_BITS_MAX + 1] = {0};
    for (size_t value = 0; value < HUFFMAN_VALUES; value++) {
        if (code->lengths[value] != 0) {
            of_length[code->lengths[value]]++;
        }
    }
    for (size_t length = HUFFMAN_BITS_MAX; length > 0; length--) {
        const unsigned nodes = next[length] + of_length[length];
        assert(nodes % 2 == 0 && nodes <= HUFFMAN_VALUES);
        next[length - 1] = nodes / 2;
    }
    assert(next[0] == 1);
    for (size_t value = 0; value < HUFFMAN_VALUES; value++) {
        if (code->lengths[value] != 0) {
            code->codes[value] = (uint8_t)next[code->lengths[value]]++;
        }
    }
}

void huffman_build(huffman_code *code, const uint32_t counts[HUFFMAN_VALUES])
{
    uint32_t sorted[HUFFMAN_VALUES];
    const size_t used = sort_values(counts, sorted);
    assert(used >= 2);
    memset(code, 0, sizeof *code);
    choose_lengths(sorted, used, code->lengths);
    assign_codes(code);
}

/* Shares the FSE states among the weights. Each gets at least one, so none gets all: the decoder
 * finds the end of the weights only by running out of bits. */
static void share_states(const uint8_t weights[], size_t count, unsigned shares[WEIGHT_KINDS])
{
    assert(count > 0);
    unsigned seen[WEIGHT_KINDS] = {0};
    for (size_t i = 0; i < count; i++) {
        seen[weights[i]]++;
    }
    unsigned left = FSE_STATES;
    size_t commonest = 0;
    for (size_t kind = 0; kind < WEIGHT_KINDS; kind++) {
        shares[kind] = 1 + seen[kind] * (FSE_STATES - WEIGHT_KINDS) / (unsigned)count;
        left -= shares[kind];
        commonest = seen[kind] > seen[commonest] ? kind : commonest;
    }
    shares[commonest] += left;
}

/* RFC 8878, section 4.1.1. A field is as wide as the states left require, and low numbers save a
 * bit. */
static uint8_t *put_shares(const unsigned shares[WEIGHT_KINDS], uint8_t *start)
{
    bit_writer out = {.next = start};
    bits_put(&out, FSE_BITS - FSE_BITS_MIN, 4);
    unsigned largest = FSE_STATES + 1;
    for (size_t kind = 0; kind < WEIGHT_KINDS; kind++) {
        const unsigned bits = bits_log2(largest);
        const unsigned spare = (2U << bits) - 1 - largest;
        const unsigned number = shares[kind] + 1;
        bits_put(&out, number >> bits != 0 ? number + spare : number, bits + (number >= spare));
        largest -= shares[kind];
    }
    return bits_end(&out);
}

/* Lists each weight's states in rising order. */
static void spread_states(const unsigned shares[WEIGHT_KINDS], uint8_t states[][FSE_STATES])
{
    uint8_t owners[FSE_STATES] = {0};
    unsigned at = 0;
    for (uint8_t kind = 0; kind < WEIGHT_KINDS; kind++) {
        for (unsigned i = 0; i < shares[kind]; i++) {
            owners[at] = kind;
            at = (at + FSE_STATES / 2 + FSE_STATES / 8 + 3) % FSE_STATES;
        }
    }
    unsigned listed[WEIGHT_KINDS] = {0};
    for (uint8_t state = 0; state < FSE_STATES; state++) {
        states[owners[state]][listed[owners[state]]++] = state;
    }
}

/* Two FSE states take turns, from the last weight to the first. */
static uint8_t *put_coded_weights(const uint8_t weights[], size_t count, uint8_t *start)
{
    unsigned shares[WEIGHT_KINDS];
    uint8_t states[WEIGHT_KINDS][FSE_STATES] = {{0}};
    share_states(weights, count, shares);
    spread_states(shares, states);
    bit_writer out = {.next = put_shares(shares, start)};
    unsigned turns[2] = {0, 0};
    for (size_t i = count; i-- > 0;) {
        const unsigned share = shares[weights[i]];
        unsigned rank = 0; /* a weight's first state always reads a bit, as the last two must */
        if (i + 2 < count) {
            const unsigned next = FSE_STATES + turns[i % 2];
            unsigned bits = 0;
            while (next >> bits >= 2 * share) {
                bits++;
            }
            bits_put(&out, next & ((1U << bits) - 1), bits);
            rank = (next >> bits) - share;
        }
        turns[i % 2] = states[weights[i]][rank];
    }
    bits_put(&out, turns[1], FSE_BITS);
    bits_put(&out, turns[0], FSE_BITS);
    return bits_end_marked(&out);
}

uint8_t *huffman_describe(const huffman_code *code, uint8_t *out)
{
    uint8_t longest = 0;
    size_t count = 0; /* the weight of the last value that has a code is implied */
    for (size_t value = 0; value < HUFFMAN_VALUES; value++) {
        longest = code->lengths[value] > longest ? code->lengths[value] : longest;
        count = code->lengths[value] != 0 ? value : count;
    }
    uint8_t weights[HUFFMAN_VALUES] = {0};
    for (size_t value = 0; value < count; value++) {
        const uint8_t length = code->lengths[value];
        weights[value] = length == 0 ? 0 : (uint8_t)(longest + 1 - length);
    }
    if (count > PLAIN_WEIGHTS_MAX) {
        uint8_t *end = put_coded_weights(weights, count, out + 1);
        *out = (uint8_t)(end - (out + 1));
        return end - (out + 1) <= CODED_WEIGHTS_MAX_BYTES ? end : NULL;
    }
    *out++ = (uint8_t)(CODED_WEIGHTS_MAX_BYTES + count);
    for (size_t value = 0; value < count; value += 2) {
        *out++ = (uint8_t)(weights[value] << 4 | weights[value + 1]);
    }
    return out;
}

const uint8_t *huffman_parse(huffman_code *code, const uint8_t *in, const uint8_t *end)
{
    if (in == end || *in <= CODED_WEIGHTS_MAX_BYTES) {
        return NULL;
    }
    const size_t count = *in++ - (size_t)CODED_WEIGHTS_MAX_BYTES;
    if ((size_t)(end - in) < (count + 1) / 2) {
        return NULL;
    }
    uint8_t weights[PLAIN_WEIGHTS_MAX + 1];
    unsigned total = 0;
    for (size_t value = 0; value < count; value++) {
        weights[value] = (in[value / 2] >> (value % 2 == 0 ? 4 : 0)) & 0x0f;
        total += (1U << weights[value]) / 2;
    }
    if (total == 0 || total >= 1U << HUFFMAN_BITS_MAX) {
        return NULL;
    }
    const unsigned longest = bits_log2(total) + 1;
    const unsigned rest = (1U << longest) - total;
    weights[count] = (uint8_t)(bits_log2(rest) + 1);
    if ((rest & (rest - 1)) != 0 || memchr(weights, 1, count + 1) == NULL) {
        return NULL;
    }
    memset(code, 0, sizeof *code);
    for (size_t value = 0; value <= count; value++) {
        code->lengths[value] = weights[value] == 0 ? 0 : (uint8_t)(longest + 1 - weights[value]);
    }
    assign_codes(code);
    return in + (count + 1) / 2;
}
