#include "client/cli/checkpoint/compare.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "client/cli/ui/progress.h"
#include "common/tensor/convert.h"
#include "common/util/error.h"
#include "common/util/size.h"

enum { BLOCK_ELEMENTS = 1024 };

/* The type of a complex number's parts; any other stays. */
static ckptd_dtype scalar_of(ckptd_dtype dtype)
{
    switch (dtype) {
    case CKPTD_COMPLEX32:
        return CKPTD_FLOAT16;
    case CKPTD_COMPLEX64:
        return CKPTD_FLOAT32;
    case CKPTD_COMPLEX128:
        return CKPTD_FLOAT64;
    default:
        return dtype;
    }
}

static bool is_complex(ckptd_dtype dtype)
{
    return scalar_of(dtype) != dtype;
}

static bool is_wide_integer(ckptd_dtype dtype)
{
    return dtype == CKPTD_INT64 || dtype == CKPTD_UINT64;
}

bool compare_same_shape(const ckptd_entry *a, const ckptd_entry *b)
{
    return a->ndim == b->ndim &&
           (a->ndim == 0 || memcmp(a->shape, b->shape, a->ndim * sizeof *a->shape) == 0);
}

bool compare_is_possible(const ckptd_entry *a, const ckptd_entry *b)
{
    return compare_same_shape(a, b) &&
           (a->dtype == b->dtype || (is_complex(a->dtype) && is_complex(b->dtype)) ||
            (convert_is_real(a->dtype) && convert_is_real(b->dtype)));
}

static void record(difference *found, double distance)
{
    found->differing += distance != 0;
    found->nan_on_one_side += isnan(distance) != 0;
    found->largest = distance > found->largest ? distance : found->largest;
}

static double distance_of(double a, double b)
{
    return a == b || (isnan(a) && isnan(b)) ? 0 : fabs(a - b);
}

static void compare_numbers(ckptd_dtype a_dtype, const char *a, ckptd_dtype b_dtype, const char *b,
                            size_t count, difference *found)
{
    assert(count <= BLOCK_ELEMENTS);
    double left[2 * BLOCK_ELEMENTS];
    double right[2 * BLOCK_ELEMENTS];
    const size_t parts = is_complex(a_dtype) ? 2 : 1;
    convert_to_doubles(scalar_of(a_dtype), a, parts * count, left);
    convert_to_doubles(scalar_of(b_dtype), b, parts * count, right);
    for (size_t i = 0; i < parts * count; i += parts) {
        const double real = distance_of(left[i], right[i]);
        /* hypot would need glibc 2.35 */
        record(found,
               parts == 1 ? real : (double)hypotl(real, distance_of(left[i + 1], right[i + 1])));
    }
}

/* As doubles, neighbours above 2^53 would be equal. */
static void compare_wide_integers(ckptd_dtype dtype, const char *a, const char *b, size_t count,
                                  difference *found)
{
    const uint64_t bias = dtype == CKPTD_INT64 ? UINT64_C(1) << 63 : 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t left = 0;
        uint64_t right = 0;
        memcpy(&left, a + i * sizeof left, sizeof left);
        memcpy(&right, b + i * sizeof right, sizeof right);
        left ^= bias;
        right ^= bias;
        record(found, (double)(size_max(left, right) - size_min(left, right)));
    }
}

static void compare_block(ckptd_dtype a_dtype, const char *a, ckptd_dtype b_dtype, const char *b,
                          size_t count, difference *found)
{
    if (a_dtype == b_dtype && memcmp(a, b, count * ckptd_dtype_size(a_dtype)) == 0) {
        return;
    }
    if (!found->is_measured) {
        for (size_t i = 0; i < count; i++) {
            found->differing += a[i] != b[i];
        }
    } else if (a_dtype == b_dtype && is_wide_integer(a_dtype)) {
        compare_wide_integers(a_dtype, a, b, count, found);
    } else {
        compare_numbers(a_dtype, a, b_dtype, b, count, found);
    }
}

static ckptd_code read_piece(const compare_side *side, uint64_t start, uint64_t count,
                             ckptd_error *error)
{
    ckptd_tensor part = CKPTD_TENSOR_INIT;
    part.name = side->entry->name;
    part.dtype = side->entry->dtype;
    part.ndim = side->entry->ndim;
    part.shape = side->entry->shape;
    part.data = side->piece;
    part.size_bytes = count * ckptd_dtype_size(part.dtype);
    part.part = CKPTD_RANGE;
    part.part_offset = &start;
    part.part_extent = &count;
    return ckptd_reader_read(side->reader, &part, 1, error);
}

ckptd_code compare_values(const compare_side *a, const compare_side *b, difference *found,
                          ckptd_error *error)
{
    assert(compare_is_possible(a->entry, b->entry));
    const size_t a_bytes = ckptd_dtype_size(a->entry->dtype);
    const size_t b_bytes = ckptd_dtype_size(b->entry->dtype);
    *found = (difference){.elements = a->entry->size_bytes / a_bytes,
                          .is_measured = convert_is_real(scalar_of(a->entry->dtype))};
    const uint64_t most = COMPARE_PIECE_BYTES / size_max(a_bytes, b_bytes);
    for (uint64_t start = 0; start < found->elements; start += most) {
        const uint64_t count = size_min(most, found->elements - start);
        TRY(read_piece(a, start, count, error));
        TRY(read_piece(b, start, count, error));
        for (uint64_t at = 0; at < count; at += BLOCK_ELEMENTS) {
            compare_block(a->entry->dtype, a->piece + at * a_bytes, b->entry->dtype,
                          b->piece + at * b_bytes, size_min(BLOCK_ELEMENTS, count - at), found);
        }
        progress_advance(count * a_bytes);
    }
    return CKPTD_OK;
}
