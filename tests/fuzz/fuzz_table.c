/* The input is a tensor table. */
#include <stdlib.h>
#include <string.h>

#include "common/tensor/strided.h"
#include "common/util/text.h"
#include "tests/fuzz/example.h"
#include "tests/fuzz/harness.h"

#define DATA_BYTES (UINT64_C(1) << 40)

/* In floating point, which is exact this far and cannot wrap around. */
static double bytes_of(const ckptd_tensor *tensor)
{
    const bool whole = tensor->part == CKPTD_WHOLE;
    const uint64_t *dims = whole ? tensor->shape : tensor->part_extent;
    double size = (double)ckptd_dtype_size(tensor->dtype);
    for (uint32_t i = 0; i < (whole || tensor->part == CKPTD_BOX ? tensor->ndim : 1); i++) {
        size = dims[i] == 0 ? 0 : size * (double)dims[i];
    }
    return size;
}

static void check_order(const ckptd_tensor *tensor)
{
    uint64_t seen = 0;
    for (uint32_t i = 0; tensor->axis_order != NULL && i < tensor->ndim; i++) {
        const uint32_t axis = tensor->axis_order[i];
        REQUIRE(tensor->part != CKPTD_RANGE && axis < tensor->ndim && (seen >> axis & 1) == 0);
        seen |= UINT64_C(1) << axis;
    }
    strided layout;
    if (tensor->size_bytes <= 4 * KIB && strided_of(tensor, &layout)) {
        char *data = calloc(tensor->size_bytes, 1);
        char rows[4 * KIB];
        strided_gather(&layout, data, 0, tensor->size_bytes, rows);
        free(data);
    }
}

static void check_tensor(const table *parsed, const ckptd_tensor *tensor, uint32_t ranks)
{
    const size_t length = strlen(tensor->name);
    REQUIRE(length > 0 && length <= CKPTD_MAX_NAME_BYTES && text_is_utf8(tensor->name, length));
    size_t namesakes = 0;
    double named_bytes = 0;
    size_t targets = 0;
    for (size_t i = 0; i < parsed->count; i++) {
        const ckptd_tensor *other = &parsed->tensors[i];
        if (strcmp(other->name, tensor->name) == 0) {
            namesakes++;
            named_bytes += (double)other->size_bytes;
            REQUIRE(other->dtype == tensor->dtype && other->ndim == tensor->ndim);
        }
        targets += tensor->alias_of != NULL && other->alias_of == NULL &&
                   strcmp(other->name, tensor->alias_of) == 0;
    }
    REQUIRE(namesakes == 1 || (tensor->alias_of == NULL && tensor->part != CKPTD_WHOLE));
    if (tensor->alias_of != NULL) {
        REQUIRE(targets > 0 && tensor->size_bytes == 0);
    } else {
        REQUIRE(ckptd_dtype_name(tensor->dtype) != NULL && tensor->ndim <= CKPTD_MAX_DIMS);
        REQUIRE(tensor->size_bytes <= CKPTD_MAX_TENSOR_BYTES);
        REQUIRE(bytes_of(tensor) == (double)tensor->size_bytes);
        ckptd_tensor whole = *tensor;
        whole.part = CKPTD_WHOLE;
        REQUIRE(ranks > 1 || bytes_of(&whole) == named_bytes);
        check_order(tensor);
    }
}

static void check_table(const table *parsed, const uint8_t *data, size_t size, uint32_t ranks)
{
    uint64_t end = 0;
    uint64_t raw_bytes = 0;
    for (size_t i = 0; i < parsed->count; i++) {
        check_tensor(parsed, &parsed->tensors[i], ranks);
        REQUIRE(parsed->offsets[i] >= end && parsed->offsets[i] <= DATA_BYTES);
        const uint64_t slot_bytes = slot_table_data_bytes(&parsed->tensors[i]);
        end = parsed->offsets[i] + slot_bytes;
        raw_bytes += slot_bytes;
    }
    REQUIRE(end <= DATA_BYTES && raw_bytes == parsed->raw_bytes);

    /* Written again, it may differ in its padding alone, which is written as zeros. */
    REQUIRE(slot_table_size(parsed) == size);
    uint8_t *again = malloc(size);
    slot_table_write(parsed, again);
    for (size_t i = 0; i < size; i++) {
        REQUIRE(again[i] == data[i] || again[i] == 0);
    }
    free(again);
}

static bool read_for(const uint8_t *data, size_t size, uint32_t ranks)
{
    table parsed;
    harness_mark_heap();
    const ckptd_code code = slot_table_read(data, size, DATA_BYTES, ranks, &parsed, &harness_error);
    REQUIRE(harness_heap_peak_bytes() <= 8 * size + KIB);
    if (code == CKPTD_OK) {
        check_table(&parsed, data, size, ranks);
    } else {
        harness_check_refusal(code);
    }
    slot_table_free(&parsed);
    return code == CKPTD_OK;
}

bool target_run(const uint8_t *data, size_t size)
{
    const bool alone = read_for(data, size, 1);
    const bool together = read_for(data, size, 2);
    REQUIRE(together || !alone);
    return together;
}

static void seed_pair(ckptd_tensor pair[2])
{
    uint64_t offsets[] = {0, 512};
    const table layout = {.tensors = pair, .offsets = offsets, .count = COUNT_OF(offsets)};
    char bytes[1024];
    slot_table_write(&layout, bytes);
    harness_seed(bytes, slot_table_size(&layout));
}

static void seed_replicas(void)
{
    ckptd_tensor pair[] = {example_table.tensors[0], example_table.tensors[4]};
    pair[0].replicas = pair[1].replicas = 2;
    pair[1].replica = 1;
    seed_pair(pair);
}

static void seed_shards(void)
{
    static const uint64_t starts[] = {0, 3};
    static const uint64_t counts[] = {3, 4};
    ckptd_tensor pair[] = {example_table.tensors[5], example_table.tensors[5]};
    for (size_t i = 0; i < COUNT_OF(pair); i++) {
        pair[i].part_offset = &starts[i];
        pair[i].part_extent = &counts[i];
        pair[i].size_bytes = counts[i];
    }
    seed_pair(pair);
}

void target_prepare(void)
{
    seed_shards();
    seed_replicas();
    char with_view[1024];
    slot_table_write(&example_zip_table, with_view);
    harness_seed(with_view, slot_table_size(&example_zip_table));
    for (table layout = example_table; layout.count > 0; layout.count--) {
        char bytes[1024];
        REQUIRE(slot_table_size(&layout) <= sizeof bytes);
        slot_table_write(&layout, bytes);
        harness_seed(bytes, slot_table_size(&layout));
    }
}
