/* The pipeline alone: a plain buffer stands for the slot, and common/reader reads the result. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/reader/checkpoint_reader.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "daemon/pipeline/part_writer.h"

#define SUCCEEDS(call) cr_assert_eq((call), CKPTD_OK, "%s: %s", #call, failure.message)

enum { FROZEN, TRAINED, TENSORS, ELEMENTS = 50000 };

static uint32_t slot[TENSORS][ELEMENTS];
static char top[] = "/tmp/ckptd-part-XXXXXX";
static folder directory;
static encode_pool encoders;
static pool *io;
static dedup_history history;
static ckptd_error failure;
static ckptd_error warning;

static void describe(ckptd_tensor tensors[TENSORS], uint32_t data[TENSORS][ELEMENTS])
{
    static const uint64_t shape[] = {ELEMENTS};
    for (size_t i = 0; i < TENSORS; i++) {
        tensors[i] = (ckptd_tensor){.name = i == FROZEN ? "frozen" : "trained",
                                    .dtype = CKPTD_INT32,
                                    .ndim = 1,
                                    .shape = shape,
                                    .data = data[i],
                                    .size_bytes = sizeof data[i]};
    }
}

static void begin(void)
{
    cr_assert_not_null(mkdtemp(top));
    SUCCEEDS(folder_open(top, &directory, &failure));
    const encode_pool_options options = {.workers = 2, .links = true, .link_check_ms = 3600000};
    SUCCEEDS(encode_pool_start(&encoders, &options, &failure));
    SUCCEEDS(pool_create("test-io", encoders.io_threads, false, &io, &failure));
}

static void end(void)
{
    dedup_history_free(&history);
    pool_free(io);
    encode_pool_stop(&encoders);
    SUCCEEDS(folder_remove(&directory, name_in("..", strrchr(top, '/') + 1).text, &failure));
    folder_close(&directory);
}

TestSuite(part_writer, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void ignore_consumed(void *context)
{
    (void)context;
}

static ckptd_code write_part(const folder *target, int64_t step, stream_window *window)
{
    for (uint32_t i = 0; i < ELEMENTS; i++) {
        slot[FROZEN][i] = i * 2654435761U;
        slot[TRAINED][i] = i * 40503U + (uint32_t)step;
    }
    ckptd_tensor tensors[TENSORS];
    describe(tensors, slot);
    const table layout = {.tensors = tensors,
                          .offsets = (uint64_t[]){0, sizeof slot[0]},
                          .count = TENSORS,
                          .raw_bytes = sizeof slot};
    const save_meta meta = {.epoch = 1,
                            .sequence = (uint64_t)step,
                            .writer = {"00000000000000aa"},
                            .lineage = 1,
                            .step = step,
                            .ranks = 1};
    _Atomic uint64_t done_bytes = 0;
    _Atomic uint64_t heartbeats = 0;
    catalog list = {0};
    const part_writer_input input = {.shared = &encoders,
                                     .io = io,
                                     .run = &directory,
                                     .list = &list,
                                     .save = target,
                                     .history = &history,
                                     .meta = &meta,
                                     .epoch = &directory,
                                     .layout = &layout,
                                     .slot = (const char *)slot,
                                     .window = window,
                                     .done_bytes = &done_bytes,
                                     .heartbeats = &heartbeats,
                                     .warning = &warning};
    const ckptd_code code = part_writer_write(&input, &failure);
    stream_window_destroy(window);
    catalog_free(&list);
    cr_assert(code != CKPTD_OK || done_bytes == sizeof slot);
    return code;
}

/* Saves a step as a checkpoint, checks that it reads back, and returns its linked bytes. */
static uint64_t save_step(int64_t step)
{
    folder target;
    SUCCEEDS(folder_make_in(&directory, name_checkpoint((uint64_t)step, step).text, &target, NULL,
                            &failure));
    stream_window window = {.data_bytes = sizeof slot, .filled_bytes = sizeof slot};
    stream_window_init(&window);
    SUCCEEDS(write_part(&target, step, &window));
    manifest root;
    SUCCEEDS(manifest_gather(posix_store(&target), &root, &failure));
    SUCCEEDS(manifest_publish(&target, &root, &failure));

    static uint32_t restored[TENSORS][ELEMENTS];
    memset(restored, 0, sizeof restored);
    ckptd_tensor tensors[TENSORS];
    describe(tensors, restored);
    checkpoint_reader reader;
    SUCCEEDS(checkpoint_reader_open(&reader, posix_store(&target), &root,
                                    &(checkpoint_reader_options){0}, &failure));
    SUCCEEDS(checkpoint_reader_read(&reader, tensors, TENSORS, NULL, &failure));
    cr_assert(memcmp(restored, slot, sizeof slot) == 0);
    checkpoint_reader_close(&reader);
    const uint64_t linked_bytes = root.totals.linked_bytes;
    manifest_free(&root);
    folder_close(&target);
    return linked_bytes;
}

Test(part_writer, gives_stable_chunks_a_pack_and_a_second_copy_and_then_links_them)
{
    cr_assert_eq(save_step(1), 0);
    cr_assert_eq(save_step(2), 0);
    cr_assert_eq(save_step(3), 0);
    cr_assert_gt(save_step(4), 0);
    cr_assert_eq(warning.code, CKPTD_OK);
}

Test(part_writer, writes_again_a_pack_that_reads_back_wrong)
{
    save_step(1);
    save_step(2);
    const inner_path path = name_in(name_checkpoint(2, 2).text, name_pack(0, 0).text);
    struct stat status;
    SUCCEEDS(folder_stat(&directory, path.text, &status, &failure));
    SUCCEEDS(folder_remove(&directory, path.text, &failure));
    file zeros;
    SUCCEEDS(file_create(&directory, path.text, false, &zeros, &failure));
    SUCCEEDS(file_truncate(&zeros, (uint64_t)status.st_size, &failure));
    file_close(&zeros);

    cr_assert_eq(save_step(3), 0);
    cr_assert(warning.code == CKPTD_ERR_DAMAGED && strstr(warning.message, "fresh copy") != NULL);
}

Test(part_writer, reads_back_each_copy_again_only_when_its_check_is_old)
{
    for (int64_t step = 1; step <= 4; step++) {
        save_step(step);
    }
    cr_assert_eq(history.verified.count, 2);
    verified_pack *copies = history.verified.items;
    const uint64_t earlier_ms = copies[0].checked_ms = copies[1].checked_ms = clock_ms() - 1000;
    cr_assert_gt(save_step(5), 0);
    cr_assert(copies[0].checked_ms == earlier_ms && copies[1].checked_ms == earlier_ms);
    encoders.link_check_ms = 1000;
    cr_assert_gt(save_step(6), 0);
    cr_assert(copies[0].checked_ms > earlier_ms && copies[1].checked_ms > earlier_ms);
}

Test(part_writer, a_broken_window_fails_the_part_and_leaves_no_index)
{
    stream_window window = {
        .ring_bytes = sizeof slot, .data_bytes = sizeof slot, .on_consumed = ignore_consumed};
    stream_window_init(&window);
    const ckptd_error cause = {.code = CKPTD_ERR_INTERRUPTED, .message = "the trainer died"};
    cr_assert(stream_window_fill(&window, sizeof slot / 2));
    cr_assert(stream_window_break(&window, &cause));
    cr_assert_eq(write_part(&directory, 1, &window), CKPTD_ERR_INTERRUPTED);
    cr_assert_str_eq(failure.message, cause.message);
    struct stat status;
    cr_assert_eq(folder_stat(&directory, name_index(0).text, &status, &failure),
                 CKPTD_ERR_NOT_FOUND);
}
