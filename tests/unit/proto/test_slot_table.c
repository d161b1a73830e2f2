#include "proto/slot_table.h"
#include "tests/support/c/job.h"

/* A table as the protocol lays it out, independently of slot_table_write. */
typedef struct sample {
    slot_table_header header;
    slot_table_record first;
    uint64_t first_shape[1];
    char first_name[8];
    slot_table_record second;
    char second_names[8];
} sample;

static const sample sound = {
    .header = {SLOT_TABLE_MAGIC, 2},
    .first = {.offset = 64, .size_bytes = 40, .name_bytes = 1, .dtype = CKPTD_FLOAT32, .ndim = 1},
    .first_shape = {10},
    .first_name = "a",
    .second = {.offset = 104, .name_bytes = 1, .alias_bytes = 1},
    .second_names = "b\0a",
};

static ckptd_code check(const sample *source, size_t size)
{
    table parsed;
    const ckptd_code code = slot_table_read(source, size, 128, 1, &parsed, &fixture_error);
    slot_table_free(&parsed);
    return code;
}

Test(table, reads_a_private_copy_and_writes_the_same_bytes)
{
    sample shared = sound;
    table parsed;
    MUST(slot_table_read(&shared, sizeof shared, 104, 1, &parsed, &fixture_error));
    memset(&shared, 0xff, sizeof shared);
    cr_assert(parsed.count == 2 && parsed.raw_bytes == 40 && parsed.offsets[0] == 64);
    cr_assert_eq(parsed.tensors[0].shape[0], 10);
    cr_assert_str_eq(parsed.tensors[1].alias_of, "a");
    cr_assert_eq(slot_table_size(&parsed), sizeof sound);
    slot_table_write(&parsed, &shared);
    cr_assert_arr_eq(&shared, &sound, sizeof sound);
    slot_table_free(&parsed);
}

#define MUST_REFUSE(change, code, words)                         \
    do {                                                         \
        sample spoiled = sound;                                  \
        spoiled.change;                                          \
        MUST_FAIL(check(&spoiled, sizeof spoiled), code, words); \
    } while (0)

Test(table, a_bad_table_per_rule)
{
    MUST_REFUSE(header.magic = 0, CKPTD_ERR_PROTOCOL, "no tensor table");
    MUST_REFUSE(header.count = UINT32_MAX, CKPTD_ERR_LIMIT, "limit");
    MUST_REFUSE(header.count = 100, CKPTD_ERR_PROTOCOL, "too short");
    MUST_REFUSE(header.count = 3, CKPTD_ERR_PROTOCOL, "entry 2");
    MUST_REFUSE(header.count = 1, CKPTD_ERR_PROTOCOL, "bytes follow");
    MUST_REFUSE(first.ndim = 255, CKPTD_ERR_PROTOCOL, "entry 0");
    MUST_REFUSE(first.name_bytes = 2, CKPTD_ERR_PROTOCOL, "entry 0");
    MUST_REFUSE(first_name[1] = 'x', CKPTD_ERR_PROTOCOL, "entry 0");
    MUST_REFUSE(second.size_bytes = 1, CKPTD_ERR_PROTOCOL, "entry 1");
    MUST_REFUSE(first.dtype = 200, CKPTD_ERR_INVALID, "no dtype");
    MUST_REFUSE(first.part = 3, CKPTD_ERR_INVALID, "no kind of part");
    MUST_REFUSE(first.role = 3, CKPTD_ERR_PROTOCOL, "entry 0");
    MUST_REFUSE(first.role = SLOT_TABLE_REPLICA_COPY, CKPTD_ERR_INVALID, "no other rank");
    MUST_REFUSE(first_shape[0] = 11, CKPTD_ERR_INVALID, "float32[11] takes 44");
    MUST_REFUSE(first_shape[0] = (1ULL << 62) + 10, CKPTD_ERR_LIMIT, "past the limit");
    MUST_REFUSE(first.offset = 89, CKPTD_ERR_PROTOCOL, "outside");
    MUST_REFUSE(first.offset = UINT64_MAX - 8, CKPTD_ERR_PROTOCOL, "outside");
    MUST_REFUSE(second.offset = 103, CKPTD_ERR_PROTOCOL, "before the previous one ends");
    MUST_REFUSE(second_names[0] = 'a', CKPTD_ERR_INVALID, "duplicate name");
    MUST_REFUSE(second_names[2] = 'z', CKPTD_ERR_INVALID, "not in the save");
    MUST_FAIL(check(&sound, SLOT_TABLE_MAX_BYTES + 1), CKPTD_ERR_LIMIT, "larger than");
}

Test(table, an_axis_order_follows_the_shape_and_is_checked)
{
    struct {
        slot_table_header header;
        slot_table_record record;
        uint64_t shape[2];
        uint32_t order[2];
        char name[8];
    } ordered = {{SLOT_TABLE_MAGIC, 1},
                 {.size_bytes = 6, .name_bytes = 1, .ndim = 2, .role = SLOT_TABLE_HAS_ORDER},
                 {2, 3},
                 {1, 0},
                 "a"};
    table parsed;
    MUST(slot_table_read(&ordered, sizeof ordered, 64, 1, &parsed, &fixture_error));
    cr_assert(parsed.tensors[0].axis_order[0] == 1 && slot_table_size(&parsed) == sizeof ordered);
    slot_table_free(&parsed);
    ordered.order[1] = UINT32_MAX;
    MUST_FAIL(slot_table_read(&ordered, sizeof ordered, 64, 1, &parsed, &fixture_error),
              CKPTD_ERR_INVALID, "axis_order");
    slot_table_free(&parsed);
}

Test(table, a_view_follows_the_shape_and_must_lie_in_its_tensor)
{
    struct {
        slot_table_header header;
        slot_table_record first;
        uint64_t first_shape[1];
        char first_name[8];
        slot_table_record second;
        uint64_t shape[1];
        uint64_t view[2];
        char names[8];
    } viewed = {sound.header, sound.first, {10}, "a", sound.second, {3}, {1, 4}, "b\0a"};
    viewed.second.dtype = CKPTD_FLOAT32;
    viewed.second.ndim = 1;
    viewed.second.role = SLOT_TABLE_HAS_VIEW;
    table parsed;
    MUST(slot_table_read(&viewed, sizeof viewed, 104, 1, &parsed, &fixture_error));
    cr_assert(parsed.tensors[1].view[1] == 4 && slot_table_size(&parsed) == sizeof viewed);
    slot_table_free(&parsed);
    static const uint64_t strides[] = {5, UINT64_C(1) << 63};
    for (size_t i = 0; i < COUNT_OF(strides); i++) {
        viewed.view[1] = strides[i];
        MUST_FAIL(slot_table_read(&viewed, sizeof viewed, 104, 1, &parsed, &fixture_error),
                  CKPTD_ERR_INVALID, "view");
        slot_table_free(&parsed);
    }
}

Test(table, one_cut_at_any_length_is_refused)
{
    for (size_t size = 0; size < sizeof sound; size++) {
        cr_assert_eq(check(&sound, size), CKPTD_ERR_PROTOCOL, "%zu bytes", size);
    }
}
