/* What is saved comes back, bit for bit. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "common/codec/chunk.h"
#include "common/util/size.h"
#include "tests/integration/suite.h"

TestSuite(round_trip, .init = fixture_begin, .fini = suite_end, .timeout = TEST_LIMIT_S);

static void expect_entries(const char *path)
{
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open(path, NULL, &reader, &fixture_error));
    cr_assert_eq(ckptd_reader_count(reader), state.count);
    for (size_t i = 0; i < state.count; i++) {
        const ckptd_tensor *saved = &state.items[i];
        const ckptd_entry *entry = ckptd_reader_entry(reader, i);
        if (entry != ckptd_reader_find(reader, saved->name) || entry->dtype != saved->dtype ||
            entry->ndim != saved->ndim || entry->size_bytes != saved->size_bytes ||
            (saved->ndim > 0 && memcmp(entry->shape, saved->shape, saved->ndim * 8UL) != 0)) {
            cr_assert_fail("the entry of '%s' differs", saved->name);
        }
    }
    cr_assert_null(ckptd_reader_entry(reader, state.count));
    cr_assert_null(ckptd_reader_find(reader, "absent"));
    ckptd_reader_close(reader);
}

/* Saves `state` as step 1, reads it back, and gives the stored size. */
static uint64_t round_trip(const char *path, ckptd_codec codec)
{
    ckptd_options options = job_options();
    options.codec = codec;
    ckptd *handle = job_open(path, &options);
    job_save(handle, &state, 1);
    job_expect_latest(handle, &state, 1);
    const uint64_t stored_bytes = job_stats(handle).last_stored_bytes;
    job_close(handle);
    expect_entries(path);
    MUST(job_verify(path));
    /* Noise is NaN now and then in the narrow floats, and that is all there is to warn of. */
    const char *rest = strstr(fixture_warnings, "with NaN") != NULL
                           ? strchr(fixture_warnings, '\n') + 1
                           : fixture_warnings;
    cr_assert_str_empty(rest, "%s", fixture_warnings);
    fixture_warnings[0] = '\0';
    return stored_bytes;
}

Test(round_trip, every_dtype_with_every_codec)
{
    uint64_t raw_bytes = 0;
    for (ckptd_dtype dtype = CKPTD_BYTES; dtype <= CKPTD_FLOAT4_E2M1FN_X2; dtype++) {
        raw_bytes += state_add(&state, ckptd_dtype_name(dtype), dtype, 40001)->size_bytes;
    }
    const uint64_t none_bytes = round_trip("none", CKPTD_CODEC_NONE);
    const uint64_t lz4_bytes = round_trip("lz4", CKPTD_CODEC_LZ4);
    cr_assert_geq(none_bytes, raw_bytes);
    cr_assert_lt(lz4_bytes, raw_bytes);
    cr_assert_lt(round_trip("auto", CKPTD_CODEC_AUTO), lz4_bytes);
}

Test(round_trip, no_tensors_at_all)
{
    round_trip("run", CKPTD_CODEC_AUTO);
}

Test(round_trip, empty_scalar_and_deep_shapes)
{
    state_add(&state, "empty", CKPTD_FLOAT32, 0);
    round_trip("only_empty", CKPTD_CODEC_AUTO);
    uint64_t deep[CKPTD_MAX_DIMS];
    for (size_t i = 0; i < CKPTD_MAX_DIMS; i++) {
        deep[i] = i % 16 == 0 ? 3 : 1;
    }
    state_add_shaped(&state, "scalar", CKPTD_FLOAT64, 0, NULL);
    state_add_shaped(&state, "deep", CKPTD_INT16, CKPTD_MAX_DIMS, deep);
    state_add_shaped(&state, "hollow", CKPTD_INT8, 3, (uint64_t[]){7, 0, 1000000000000});
    round_trip("run", CKPTD_CODEC_AUTO);
}

Test(round_trip, many_small_tensors)
{
    for (unsigned i = 0; i < 20000; i++) {
        char name[32];
        snprintf(name, sizeof name, "layer/%u", i);
        state_add(&state, name, i % 2 == 0 ? CKPTD_BFLOAT16 : CKPTD_BYTES, i % 67);
    }
    round_trip("run", CKPTD_CODEC_AUTO);
}

Test(round_trip, sizes_around_a_chunk)
{
    state_add(&state, "under", CKPTD_BYTES, CHUNK_BYTES - 1);
    state_add(&state, "exact", CKPTD_FLOAT32, CHUNK_BYTES / 4);
    state_add(&state, "over", CKPTD_BYTES, CHUNK_BYTES + 1);
    state_add(&state, "several", CKPTD_FLOAT16, CHUNK_BYTES + 3);
    round_trip("run", CKPTD_CODEC_AUTO);
}

Test(round_trip, a_tensor_that_spans_packs)
{
    state_add(&state, "before", CKPTD_INT8, 5);
    state_add(&state, "large", CKPTD_FLOAT32, 140 * MIB / 4 + 1);
    state_add(&state, "after", CKPTD_INT8, 5);
    round_trip("run", CKPTD_CODEC_LZ4);
    cr_assert_eq(access("run/000001-step-1/rank-00000-00001.pack", F_OK), 0);
}

Test(round_trip, odd_names)
{
    static const char *const names[] = {
        "../../up", "/",       ".",        " ", "a\"b\\c", "line\nbreak\t\x01\x7f",
        "%s%n",     "\\u0000", "权重/é/😀", "A", "a",       "\",\"checksum\":\""};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        state_add(&state, names[i], CKPTD_INT32, 3);
    }
    char longest[CKPTD_MAX_NAME_BYTES + 1] = {0};
    memset(longest, '\n', CKPTD_MAX_NAME_BYTES);
    state_add(&state, longest, CKPTD_INT32, 3);
    round_trip("a run/with \"odd\"\n\xff name", CKPTD_CODEC_AUTO);
}

Test(round_trip, an_alias_is_stored_once_and_read_under_both_names)
{
    state_add(&state, "embedding", CKPTD_FLOAT32, 5000);
    state_fill(&state, 1);
    ckptd_tensor both[] = {CKPTD_TENSOR_INIT, state.items[0]};
    both[0].name = "head";
    both[0].alias_of = "embedding";
    ckptd *handle = job_open("run", NULL);
    MUST(ckptd_save(handle, 1, both, 2, NULL, NULL, &fixture_error));
    state.items[0].name = "head";
    job_expect_latest(handle, &state, 1);
    cr_assert_eq(job_stats(handle).last_raw_bytes, 20000);

    both[0] = state.items[0];
    state_fill(&state, 2);
    MUST(ckptd_restore(handle, both, 2, NULL, NULL, &fixture_error));
    cr_assert(state_holds(&state, 1));
    job_close(handle);

    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    const ckptd_entry *head = ckptd_reader_find(reader, "head");
    cr_assert_str_eq(head->alias_of, "embedding");
    cr_assert(head->size_bytes == 20000 && head->stored_bytes == 0);
    ckptd_reader_close(reader);
}

static ckptd_code read_range(ckptd_reader *reader, uint64_t start, uint64_t count)
{
    test_state target = {0};
    ckptd_tensor part = state.items[0];
    part.data = state_add(&target, "target", CKPTD_INT32, count)->data;
    part.size_bytes = count * 4;
    part.part = CKPTD_RANGE;
    part.part_offset = &start;
    part.part_extent = &count;
    const ckptd_code code = ckptd_reader_read(reader, &part, 1, &fixture_error);
    cr_assert(code != CKPTD_OK || count == 0 ||
              memcmp(part.data, (int32_t *)state.items[0].data + start, part.size_bytes) == 0);
    state_free(&target);
    return code;
}

Test(round_trip, ranges)
{
    const uint64_t chunk = CHUNK_BYTES / 4;
    const uint64_t all = 2 * chunk + 100;
    state_add(&state, "flat", CKPTD_INT32, all);
    round_trip("run", CKPTD_CODEC_AUTO);
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    const uint64_t ranges[][2] = {{0, 1},   {chunk - 1, 2},         {chunk, chunk}, {all - 1, 1},
                                  {all, 0}, {chunk - 3, chunk + 9}, {0, all}};
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        MUST(read_range(reader, ranges[i][0], ranges[i][1]));
    }
    MUST_FAIL(read_range(reader, all - 1, 2), CKPTD_ERR_INVALID, "outside");
    MUST_FAIL(read_range(reader, UINT64_MAX, 2), CKPTD_ERR_INVALID, "outside");
    ckptd_reader_close(reader);
}

Test(round_trip, metrics_are_exact)
{
    const ckptd_metric metrics[] = {
        {"nan", NAN},       {"inf", INFINITY},     {"-inf", -INFINITY},
        {"sum", 0.1 + 0.2}, {"val/\"é\"", -0.0},   {"tiny", DBL_TRUE_MIN},
        {"huge", DBL_MAX},  {"whole", 0x1p53 + 2}, {"next", 1 + DBL_EPSILON}};
    ckptd_save_options options = CKPTD_SAVE_OPTIONS_INIT;
    options.metrics = metrics;
    options.metric_count = COUNT_OF(metrics);
    ckptd *handle = job_open("run", NULL);
    MUST(ckptd_save(handle, CKPTD_MAX_STEP, NULL, 0, &options, NULL, &fixture_error));
    job_close(handle);

    ckptd_listing *listing = NULL;
    MUST(ckptd_list("run", &listing, &fixture_error));
    const ckptd_info *info = ckptd_listing_get(listing, 0);
    cr_assert_eq(info->step, CKPTD_MAX_STEP);
    cr_assert_eq(info->metric_count, COUNT_OF(metrics));
    cr_assert(isnan(info->metrics[0].value));
    for (size_t i = 1; i < COUNT_OF(metrics); i++) {
        const ckptd_metric *read = &info->metrics[i];
        cr_assert_str_eq(read->name, metrics[i].name);
        cr_assert(read->value == metrics[i].value &&
                      !signbit(read->value) == !signbit(metrics[i].value),
                  "%s came back as %a", read->name, read->value);
    }
    ckptd_listing_free(listing);
}
