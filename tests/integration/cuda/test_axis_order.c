/* CUDA tensors whose axes lie in another order. */
#include <stdlib.h>

#include "common/util/size.h"
#include "tests/integration/cuda/trainer.h"
#include "tests/support/c/job.h"
#include "tests/support/c/order.h"

enum { MAX_TENSORS = 4 };

static ckptd *handle;
static test_state rows; /* their row-major twins on the host */
static ckptd_tensor state[MAX_TENSORS];

static void add(const char *name, ckptd_dtype dtype, uint32_t ndim, const uint64_t *shape,
                const uint32_t *order)
{
    ckptd_tensor *added = &state[rows.count];
    *added = *state_add_shaped(&rows, name, dtype, ndim, shape);
    added->memory = CKPTD_CUDA;
    added->device = 1 + (int)(rows.count % 2);
    added->stream = cuda_sim_stream(added->device);
    added->data = cuda_sim_alloc(added->device, added->size_bytes);
    added->axis_order = order;
}

static const uint32_t transposed[] = {1, 0};

static void set_up(void)
{
    static const uint32_t channels_last[] = {0, 2, 3, 1};
    trainer_init();
    fixture_begin();
    add("plain", CKPTD_UINT8, 1, SHAPE(1001), NULL);
    add("filters", CKPTD_BFLOAT16, 4, SHAPE(33, 65, 3, 3), channels_last);
    add("matrix", CKPTD_FLOAT64, 2, SHAPE(1501, 777), transposed);
}

static void tear_down(void)
{
    ckptd_close(handle, NULL);
    state_free(&rows);
    fixture_end();
}

TestSuite(axis_order, .init = set_up, .fini = tear_down, .timeout = TEST_LIMIT_S);

static char *laid_out(const ckptd_tensor *tensor, const void *row_major)
{
    char *bytes = malloc(tensor->size_bytes);
    order_lay_out(tensor, row_major, bytes);
    return bytes;
}

static void train(int64_t step)
{
    state_fill(&rows, step);
    for (size_t i = 0; i < rows.count; i++) {
        char *bytes = laid_out(&state[i], rows.items[i].data);
        cuda_sim_launch(state[i].device, state[i].stream, state[i].data, bytes,
                        state[i].size_bytes);
        free(bytes);
    }
}

static void expect_on_device(const ckptd_tensor *tensor, const void *row_major)
{
    char *expected = laid_out(tensor, row_major);
    char *found = malloc(tensor->size_bytes);
    cuda_sim_read(found, tensor->data, tensor->size_bytes);
    cr_assert_eq(memcmp(found, expected, tensor->size_bytes), 0, "%s", tensor->name);
    free(found);
    free(expected);
}

static void save(int64_t step)
{
    train(step);
    MUST(ckptd_save(handle, step, state, rows.count, NULL, NULL, &fixture_error));
}

static void expect_restored(int64_t step)
{
    job_wait(handle);
    train(-1);
    job_expect_latest(handle, &rows, step);
    MUST(ckptd_restore(handle, state, rows.count, NULL, NULL, &fixture_error));
    for (size_t i = 0; i < rows.count; i++) {
        expect_on_device(&state[i], rows.items[i].data);
    }
    trainer_assert_thread_untouched();
}

Test(axis_order, each_is_staged_with_one_copy_and_may_be_deferred)
{
    handle = job_open("run", NULL);
    MUST(ckptd_prepare(handle, state, rows.count, 0, &fixture_error));
    save(1);
    ASSERT_COUNT(CUDA_SIM_PINNED_COPIES, rows.count);
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    expect_restored(1);
    state[2].flags = CKPTD_DEFERRED;
    save(2);
    expect_restored(2);
}

Test(axis_order, a_save_in_windows_is_right_and_a_failed_copy_gives_it_up)
{
    setenv("CKPTD_MEMORY", "1M", 1);
    add("last", CKPTD_FLOAT64, 2, SHAPE(3, 200001), transposed);
    handle = job_open("run", NULL);
    cuda_sim_fail("cudaMemcpyAsync", 2, 1, SIM_NO_MEMORY);
    MUST_FAIL(ckptd_save(handle, 1, state, rows.count, NULL, NULL, &fixture_error), CKPTD_ERR_CUDA,
              "step 1 is given up");
    save(2);
    cr_assert_eq(job_stats(handle).saves_windowed, 2);
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    expect_restored(2);
}

Test(axis_order, a_box_of_several_slabs_is_read_with_few_copies)
{
    static const uint64_t offset[] = {1, 2};
    static const uint64_t extent[] = {1500, 1500};
    add("large", CKPTD_COMPLEX128, 2, SHAPE(1502, 1503), transposed);
    handle = job_open("run", NULL);
    job_commit(handle, &rows, 1);
    ckptd_tensor boxes[] = {state[3], rows.items[3]};
    for (size_t i = 0; i < COUNT_OF(boxes); i++) {
        boxes[i].part = CKPTD_BOX;
        boxes[i].part_offset = offset;
        boxes[i].part_extent = extent;
        boxes[i].size_bytes = extent[0] * extent[1] * ckptd_dtype_size(CKPTD_COMPLEX128);
    }
    MUST(ckptd_restore(handle, boxes, COUNT_OF(boxes), NULL, NULL, &fixture_error));
    expect_on_device(&boxes[0], boxes[1].data);
    cr_assert_leq(cuda_sim_count(CUDA_SIM_PINNED_COPIES), 10);
}
