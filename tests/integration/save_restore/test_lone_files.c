/* ckptd_open_files and ckptd_save_file. */
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/stock.h"
#include "tests/support/c/tamper.h"

TestSuite(lone_files, .init = suite_begin_with_failpoints, .fini = suite_end,
          .timeout = TEST_LIMIT_S);

static const char *const both[] = {"a.pt", "a.safetensors"};

static ckptd_ticket save(ckptd *handle, const char *path, int64_t seed)
{
    ckptd_ticket ticket = 0;
    state_fill(&state, seed);
    MUST(stock_save(handle, (ckptd_stock_file){.path = path, .step = seed}, state.items,
                    state.count, &ticket));
    return ticket;
}

Test(lone_files, the_older_file_stays_until_the_newer_is_whole_and_passes_its_mode_on)
{
    state_add_transposed(&state);
    ckptd *handle = stock_open();
    for (size_t i = 0; i < COUNT_OF(both); i++) {
        MUST(ckptd_wait(handle, save(handle, both[i], 1), &fixture_error));
        cr_assert_eq(chmod(both[i], 0640), 0);
        failpoint_set(FAILPOINT_STALL, 0);
        const ckptd_ticket ticket = save(handle, both[i], 2);
        failpoint_await_stall();
        cr_assert_eq(link(both[i], "older"), 0);
        failpoint_clear(FAILPOINT_STALL);
        MUST(ckptd_wait(handle, ticket, &fixture_error));
        failpoint_clear(FAILPOINT_STALLED);
        stock_expect("older", NULL, &state, 1);
        stock_expect(both[i], NULL, &state, 2);
        struct stat status;
        cr_assert(stat(both[i], &status) == 0 && (status.st_mode & 0777) == 0640);
        tamper_remove("older");
    }
    job_close(handle);
}

Test(lone_files, a_folder_lists_its_files_and_stands_for_the_latest)
{
    cr_assert_eq(mkdir("files", 0700), 0);
    ckptd *handle = stock_open();
    save(handle, "files/b.pt", 5);
    save(handle, "files/a.safetensors", 6);
    save(handle, "files/no-step.pt", 0);
    job_close(handle);
    tamper_write("files/other.pt", "PK", 2);
    job_expect_steps("files", "5 6 0");
    stock_expect("files", NULL, &state, 6);
}

Test(lone_files, a_file_larger_than_the_budget_passes_in_windows_and_outlasts_a_daemon)
{
    setenv("CKPTD_MEMORY", "12M", 1);
    state_add_large(&state);
    state_add(&state, "odd", CKPTD_INT8, 13);
    state_add_transposed(&state);
    state_add(&state, "empty", CKPTD_FLOAT16, 0);
    ckptd *handle = stock_open();
    for (size_t i = 0; i < COUNT_OF(both); i++) {
        failpoint_set(FAILPOINT_DIE_WRITING, 2 * MIB);
        cr_assert_eq(ckptd_save_state(handle, save(handle, both[i], 1)), CKPTD_DURABLE);
        cr_assert_not(failpoint_is_set(FAILPOINT_DIE_WRITING));
        stock_expect(both[i], NULL, &state, 1);
    }
    cr_assert_eq(job_stats(handle).saves_windowed, 2);
    job_close(handle);
}

Test(lone_files, a_full_disk_leaves_the_older_file)
{
    ckptd *handle = stock_open();
    MUST(ckptd_wait(handle, save(handle, "a.pt", 1), &fixture_error));
    failpoint_set(FAILPOINT_FULL, 0);
    MUST_FAIL(ckptd_wait(handle, save(handle, "a.pt", 2), &fixture_error), CKPTD_ERR_NO_SPACE,
              "writing a.pt");
    stock_expect("a.pt", NULL, &state, 1);
    failpoint_clear(FAILPOINT_FULL);
    save(handle, "a.pt", 3);
    job_close(handle);
    stock_expect("a.pt", NULL, &state, 3);
}

static ckptd_tensor view_of_weight(const uint64_t *view)
{
    static const uint64_t shape[] = {2, 3};
    return (ckptd_tensor){.struct_size = sizeof(ckptd_tensor),
                          .name = "view",
                          .dtype = CKPTD_FLOAT32,
                          .ndim = 2,
                          .shape = shape,
                          .alias_of = "weight",
                          .view = view};
}

Test(lone_files, a_view_is_read_in_row_major_order)
{
    ckptd_tensor pair[] = {state.items[0], view_of_weight((const uint64_t[]){7, 1, 100})};
    ckptd *handle = stock_open();
    state_fill(&state, 1);
    MUST(stock_save(handle, (ckptd_stock_file){.path = "a.pt"}, pair, 2, NULL));
    job_close(handle);
    uint32_t values[6];
    pair[1] = view_of_weight(NULL);
    pair[1].alias_of = NULL;
    pair[1].data = values;
    pair[1].size_bytes = sizeof values;
    stock_read("a.pt", NULL, &pair[1], 1);
    const uint32_t *all = state.items[0].data;
    const uint32_t expected[] = {all[7], all[107], all[207], all[8], all[108], all[208]};
    cr_assert_arr_eq(values, expected, sizeof values);
}

/* Saves the state to that path, with one field of the target or of the second tensor changed. */
#define MUST_REFUSE(file_path, change, code, words)                        \
    do {                                                                   \
        ckptd_stock_file target = {.path = (file_path)};                   \
        ckptd_tensor pair[] = {state.items[0], state.items[1]};            \
        change;                                                            \
        MUST_FAIL(stock_save(handle, target, pair, 2, NULL), code, words); \
    } while (0)

Test(lone_files, bad_tensors_are_refused_in_the_call)
{
    static const uint64_t inside[] = {0, 3, 1};
    static const uint64_t outside[] = {19995, 3, 1};
    static const uint64_t whole[] = {0, 10};
    ckptd *handle = stock_open();
    MUST_REFUSE("a.pt", pair[1].name = "weight", CKPTD_ERR_INVALID, "two tensors");
    MUST_REFUSE("a.pt", pair[1].data = NULL, CKPTD_ERR_INVALID, "its data is NULL");
    MUST_REFUSE("a.pt", pair[1].name = "%zip/x", CKPTD_ERR_INVALID, "opaque entries");
    MUST_REFUSE("a.pt", pair[1] = view_of_weight(outside), CKPTD_ERR_INVALID, "view");
    MUST_REFUSE("a.st", pair[1] = view_of_weight(inside), CKPTD_ERR_INVALID, "no views");
    MUST_REFUSE("a.st", pair[1].name = "__metadata__", CKPTD_ERR_INVALID, "uses that name");
    MUST_REFUSE("a.st", pair[1].name = NULL, CKPTD_ERR_INVALID, "no name");
    MUST_REFUSE(
        "a.st",
        (pair[1].part = CKPTD_RANGE, pair[1].part_offset = whole, pair[1].part_extent = whole + 1),
        CKPTD_ERR_INVALID, "no shard");
    ckptd_stock_file bare = {.struct_size = sizeof bare, .path = "a.pt", .format = CKPTD_TORCH_ZIP};
    MUST_FAIL(ckptd_save_file(handle, &bare, state.items, 2, NULL, &fixture_error),
              CKPTD_ERR_INVALID, "the first entry of a zip");
    save(handle, "b.pt", 1);
    job_close(handle);
    cr_assert(access("a.pt", F_OK) != 0 && access("a.st", F_OK) != 0);
    stock_expect("b.pt", NULL, &state, 1);
}

Test(lone_files, bad_targets_are_refused_in_the_call)
{
    static const char *const pairs[] = {"key", "\xff"};
    cr_assert_eq(mkdir("folder.pt", 0700), 0);
    ckptd *handle = stock_open();
    MUST_REFUSE("absent/a.pt", (void)0, CKPTD_ERR_NOT_FOUND, "absent");
    MUST_REFUSE("folder.pt", (void)0, CKPTD_ERR_INVALID, "not a regular file");
    MUST_REFUSE("folder.pt/", (void)0, CKPTD_ERR_INVALID, "does not end in a file's name");
    MUST_REFUSE("s3://bucket/a.pt", (void)0, CKPTD_ERR_UNSUPPORTED, "is a URL");
    MUST_REFUSE("a.pt", target.second_path = "absent/a.pt", CKPTD_ERR_NOT_FOUND, "absent");
    MUST_REFUSE("a.pt", target.step = -1, CKPTD_ERR_INVALID, "-1");
    MUST_REFUSE("a.st", target.metadata_count = 1, CKPTD_ERR_INVALID, "metadata is NULL");
    MUST_REFUSE("a.st", (target.metadata = pairs, target.metadata_count = 1), CKPTD_ERR_INVALID,
                "not UTF-8");
    ckptd_stock_file bare = CKPTD_STOCK_FILE_INIT;
    MUST_FAIL(ckptd_save_file(handle, NULL, NULL, 0, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "NULL");
    MUST_FAIL(ckptd_save_file(handle, &bare, NULL, 0, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "NULL");
    bare.path = "a.st";
    bare.format = 3;
    MUST_FAIL(ckptd_save_file(handle, &bare, NULL, 0, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "no ckptd_format");
    cr_assert_neq(ckptd_save_file(NULL, &bare, NULL, 0, NULL, NULL), CKPTD_OK);
    job_close(handle);
    cr_assert(access("a.pt", F_OK) != 0 && access("a.st", F_OK) != 0);
}

Test(lone_files, their_handle_has_no_run)
{
    ckptd *handle = NULL;
    cr_assert_eq(ckptd_open_files(NULL, NULL, &handle, NULL), CKPTD_ERR_INVALID);
    cr_assert_eq(ckptd_open_files("files", NULL, NULL, NULL), CKPTD_ERR_INVALID);
    handle = stock_open();
    const char *path = NULL;
    ckptd_reader *reader = NULL;
    const ckptd_removal removal = CKPTD_REMOVAL_INIT;
    cr_assert_eq(ckptd_save(handle, 1, state.items, 2, NULL, NULL, NULL), CKPTD_ERR_INVALID);
    cr_assert_eq(ckptd_remove(handle, &removal, NULL, NULL), CKPTD_ERR_INVALID);
    cr_assert_eq(ckptd_capture_begin(handle, 1, &path, NULL), CKPTD_ERR_INVALID);
    cr_assert_eq(ckptd_restore_begin(handle, NULL, &reader, NULL), CKPTD_ERR_INVALID);
    cr_assert_eq(ckptd_restore(handle, state.items, 2, NULL, NULL, NULL), CKPTD_ERR_INVALID);
    job_close(handle);
    cr_assert_neq(access("files", F_OK), 0);
}

Test(lone_files, no_flipped_bit_and_no_cut_passes_for_whole)
{
    test_state tiny = {0};
    state_add(&tiny, "w", CKPTD_FLOAT32, 5);
    state_fill(&tiny, 1);
    ckptd *handle = stock_open();
    for (size_t i = 0; i < COUNT_OF(both); i++) {
        MUST(stock_save(handle, (ckptd_stock_file){.path = both[i]}, tiny.items, 1, NULL));
        job_wait(handle);
        buffer whole = tamper_read(both[i]);
        for (size_t at = 0; at < whole.size; at++) {
            whole.data[at] ^= 1;
            tamper_write("spoiled", whole.data, whole.size);
            whole.data[at] ^= 1;
            cr_assert_neq(job_verify("spoiled"), CKPTD_OK, "byte %zu of %s", at, both[i]);
            tamper_write("spoiled", whole.data, at);
            cr_assert_neq(job_verify("spoiled"), CKPTD_OK, "%zu bytes of %s", at, both[i]);
        }
        buffer_free(&whole);
    }
    job_close(handle);
    state_free(&tiny);
}
