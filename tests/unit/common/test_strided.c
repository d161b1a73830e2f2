#include <stdlib.h>

#include "common/tensor/strided.h"
#include "common/util/size.h"
#include "tests/support/c/fixture.h"
#include "tests/support/c/order.h"

enum { MAX_DIMS = 5, MAX_ELEMENTS = 6000, MAX_BYTES = 16 * MAX_ELEMENTS, UNTOUCHED = 0xee };

static uint64_t random_below(uint64_t bound)
{
    static uint64_t seed;
    seed = seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (seed >> 33) % bound;
}

static ckptd_tensor random_tensor(uint64_t *shape, uint32_t *order)
{
    static const ckptd_dtype dtypes[] = {CKPTD_UINT8, CKPTD_BFLOAT16, CKPTD_FLOAT32, CKPTD_INT64,
                                         CKPTD_COMPLEX128};
    ckptd_tensor made = {.dtype = dtypes[random_below(COUNT_OF(dtypes))],
                         .ndim = 2 + (uint32_t)random_below(MAX_DIMS - 1),
                         .shape = shape,
                         .axis_order = order};
    uint64_t elements = 1;
    for (uint32_t i = 0; i < made.ndim; i++) {
        shape[i] = 1 + random_below(size_min(random_below(2) ? 4 : 75, MAX_ELEMENTS / elements));
        elements *= shape[i];
        const uint64_t other = random_below(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    made.size_bytes = elements * ckptd_dtype_size(made.dtype);
    return made;
}

static char rows[MAX_BYTES];
static char data[MAX_BYTES];
static char result[MAX_BYTES + 1];
static char landing[MAX_BYTES];

static ckptd_code read_data(void *context, uint64_t offset, uint64_t size_bytes, ckptd_error *error)
{
    (void)error;
    const strided_source *source = context;
    if (size_bytes > source->buffer_bytes || !size_fits(offset, size_bytes, sizeof data)) {
        abort();
    }
    memcpy(landing, data + offset, size_bytes);
    return CKPTD_OK;
}

static bool is_gathered(uint64_t offset, uint64_t size_bytes)
{
    const bool is_right =
        memcmp(result, rows + offset, size_bytes) == 0 && result[size_bytes] == (char)UNTOUCHED;
    memset(result, UNTOUCHED, sizeof result);
    return is_right;
}

Test(strided, any_range_of_any_order_is_gathered_and_scattered)
{
    for (size_t i = 0; i < sizeof rows; i++) {
        rows[i] = (char)random_below(256);
    }
    for (unsigned round = 0; round < 2000; round++) {
        uint64_t shape[MAX_DIMS];
        uint32_t order[MAX_DIMS] = {0};
        const ckptd_tensor tensor = random_tensor(shape, order);
        order_lay_out(&tensor, rows, data);
        strided layout;
        cr_assert_eq(strided_of(&tensor, &layout), memcmp(rows, data, tensor.size_bytes) != 0);
        if (layout.count < 2) {
            continue;
        }
        const size_t unit = layout.element_bytes;
        const uint64_t from = random_below(tensor.size_bytes / unit) * unit;
        const uint64_t size_bytes = random_below((tensor.size_bytes - from) / unit + 1) * unit;
        memset(result, UNTOUCHED, sizeof result);
        strided_gather(&layout, data, from, size_bytes, result);
        cr_assert(is_gathered(from, size_bytes), "round %u", round);

        strided_source source = {read_data, &source, landing,
                                 unit + random_below(tensor.size_bytes)};
        MUST(strided_gather_from(&layout, &source, from, size_bytes, result, &fixture_error));
        cr_assert(is_gathered(from, size_bytes), "round %u", round);

        const uint64_t to = from + size_bytes;
        strided_scatter(&layout, result, from, size_bytes, rows + from);
        strided_scatter(&layout, result, 0, from, rows);
        strided_scatter(&layout, result, to, tensor.size_bytes - to, rows + to);
        cr_assert_eq(memcmp(result, data, tensor.size_bytes), 0, "round %u", round);
    }
}
