/* Tensors whose axes lie in another order are stored as their row-major twins are. */
#include <math.h>
#include <stdlib.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
#include "tests/support/c/order.h"
#include "tests/support/c/tamper.h"

/* The same tensors as `state`, in other orders. */
static test_state twins;

static void add_twins(const char *name, ckptd_dtype dtype, uint32_t ndim, const uint64_t *shape,
                      const uint32_t *order)
{
    state_add_shaped(&state, name, dtype, ndim, shape);
    state_add_shaped(&twins, name, dtype, ndim, shape)->axis_order = order;
}

static void lay_out_twins(void)
{
    for (size_t i = 0; i < twins.count; i++) {
        order_lay_out(&twins.items[i], state.items[i].data, twins.items[i].data);
    }
}

static void begin(void)
{
    static const uint32_t transposed[] = {1, 0};
    static const uint32_t channels_last[] = {0, 2, 3, 1};
    static const uint32_t reversed[] = {2, 1, 0};
    suite_begin();
    state_free(&state);
    /* In a save in windows, room then opens up to the middle of a later element. */
    add_twins("odd bytes", CKPTD_UINT8, 1, SHAPE(4 * MIB - 1), NULL);
    add_twins("matrix", CKPTD_FLOAT32, 2, SHAPE(1501, 777), transposed);
    add_twins("empty", CKPTD_FLOAT32, 2, SHAPE(0, 3), transposed);
    add_twins("filters", CKPTD_BFLOAT16, 4, SHAPE(33, 65, 3, 3), channels_last);
    add_twins("pointwise", CKPTD_BFLOAT16, 4, SHAPE(8, 4, 1, 1), channels_last);
    add_twins("fortran", CKPTD_COMPLEX128, 3, SHAPE(3, 401, 503), reversed);
    state_fill(&state, 1);
    lay_out_twins();
}

static void end(void)
{
    state_free(&twins);
    suite_end();
}

TestSuite(axis_order, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void commit(ckptd *handle, const test_state *saved, int64_t step)
{
    MUST(ckptd_save(handle, step, saved->items, saved->count, NULL, NULL, &fixture_error));
    job_wait(handle);
}

static void write_run(const char *path, const test_state *saved)
{
    ckptd *handle = job_open(path, NULL);
    commit(handle, saved, 1);
    job_close(handle);
}

/* The lines between the first and the last hold every chunk's hash, and every pack's. */
static void expect_same_index(void)
{
    buffer texts[] = {tamper_read("run/000001-step-1/rank-00000.jsonl"),
                      tamper_read("plain/000001-step-1/rank-00000.jsonl")};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        *strstr(texts[i].data, "{\"totals\"") = '\0';
    }
    cr_assert_str_eq(strchr(texts[0].data, '\n'), strchr(texts[1].data, '\n'));
    buffer_free(&texts[0]);
    buffer_free(&texts[1]);
}

static ckptd_code read_into(const ckptd_tensor *tensors, size_t count)
{
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    const ckptd_code code = ckptd_reader_read(reader, tensors, count, &fixture_error);
    ckptd_reader_close(reader);
    return code;
}

static void expect_laid_out(const ckptd_tensor *tensor, const void *rows)
{
    char *expected = malloc(tensor->size_bytes + 1);
    order_lay_out(tensor, rows, expected);
    cr_assert(tensor->size_bytes == 0 || memcmp(tensor->data, expected, tensor->size_bytes) == 0,
              "%s", tensor->name);
    free(expected);
}

Test(axis_order, they_are_stored_as_their_twins_are_and_read_in_either_order)
{
    ((float *)state.items[1].data)[1100000] = NAN;
    lay_out_twins();
    twins.items[3].flags = twins.items[5].flags = CKPTD_DEFERRED;
    write_run("plain", &state);
    write_run("run", &twins);
    expect_same_index();
    cr_assert(tamper_holds("run/000001-step-1/rank-00000.jsonl", "\"nan\":true"));

    state_fill(&twins, -1);
    MUST(read_into(twins.items, twins.count));
    for (size_t i = 0; i < twins.count; i++) {
        expect_laid_out(&twins.items[i], state.items[i].data);
    }
}

Test(axis_order, a_save_in_windows_stores_the_same)
{
    setenv("CKPTD_MEMORY", "1M", 1);
    write_run("plain", &state);
    write_run("run", &twins);
    MUST_HOLD(fixture_warnings, "each save waits for the disk");
    expect_same_index();
}

Test(axis_order, a_box_is_read_in_any_order)
{
    write_run("run", &twins);
    ckptd_tensor boxes[] = {state.items[1], twins.items[1]};
    for (size_t i = 0; i < COUNT_OF(boxes); i++) {
        static const uint64_t offset[] = {1000, 5};
        static const uint64_t extent[] = {500, 700};
        boxes[i].part = CKPTD_BOX;
        boxes[i].part_offset = offset;
        boxes[i].part_extent = extent;
        boxes[i].size_bytes = extent[0] * extent[1] * sizeof(float);
    }
    MUST(read_into(boxes, COUNT_OF(boxes)));
    expect_laid_out(&boxes[1], boxes[0].data);
}

Test(axis_order, unchanged_chunks_are_linked_whatever_the_order_and_changed_ones_are_not)
{
    write_run("run", &state);
    ckptd *handle = job_open("run", NULL);
    commit(handle, &state, 2); /* the second copy */
    commit(handle, &twins, 3);
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    cr_assert_lt(ckptd_reader_info(reader)->new_bytes, 4 * KIB);
    ckptd_reader_close(reader);

    /* The very bytes of the first save, which in this order are other values. */
    memcpy(twins.items[1].data, state.items[1].data, state.items[1].size_bytes);
    commit(handle, &twins, 4);
    job_close(handle);
    MUST(read_into(state.items, state.count));
    expect_laid_out(&twins.items[1], state.items[1].data);
}

Test(axis_order, the_slot_of_a_trainer_that_died_serves_them)
{
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "transposed", "1", "wait", "die"));
    ckptd *handle = job_open("run", NULL);
    EVENTUALLY(job_stats(handle).daemon_pid != 0);
    test_state saved = state_small();
    state_add_transposed(&saved);
    job_expect_latest(handle, &saved, 1);
    cr_assert_eq(job_stats(handle).restored_from_memory_bytes, state_bytes(&saved));
    job_close(handle);
    state_free(&saved);
}

Test(axis_order, tied_targets_must_have_the_same_order)
{
    write_run("run", &twins);
    ckptd_tensor pair[] = {twins.items[1], twins.items[1]};
    MUST(read_into(pair, COUNT_OF(pair)));
    pair[1].axis_order = NULL;
    MUST_FAIL(read_into(pair, COUNT_OF(pair)), CKPTD_ERR_MISMATCH, "share memory");
}

static void expect_refusal(ckptd *handle, const ckptd_tensor *tensor, const char *words)
{
    MUST_FAIL(ckptd_save(handle, 2, tensor, 1, NULL, NULL, &fixture_error), CKPTD_ERR_INVALID,
              words);
    MUST_FAIL(read_into(tensor, 1), CKPTD_ERR_INVALID, words);
}

Test(axis_order, a_bad_order_is_refused_by_name)
{
    ckptd *handle = job_open("run", NULL);
    commit(handle, &twins, 1);
    ckptd_tensor bad = twins.items[1];
    bad.axis_order = ORDER(1, 1);
    expect_refusal(handle, &bad, "'matrix': its axis_order must have each of the axes 0 to 1 once");
    bad.axis_order = ORDER(2, 0);
    expect_refusal(handle, &bad, "and has 2");
    bad.axis_order = ORDER(1, 0);
    bad.part = CKPTD_RANGE;
    bad.part_offset = SHAPE(0);
    bad.part_extent = SHAPE(bad.size_bytes / sizeof(float));
    expect_refusal(handle, &bad, "'matrix': it is a range");
    job_close(handle);
}
