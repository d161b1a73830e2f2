/* Small files that lie in a checkpoint's folder as they are. */
#include <stdlib.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/tamper.h"

static ckptd *handle;

static void begin(void)
{
    suite_begin_with_failpoints();
    handle = job_open("run", NULL);
}

static void end(void)
{
    suite_close_and_end(handle);
}

TestSuite(side_files, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void save_files(int64_t step, const ckptd_file *files, size_t count)
{
    job_save_with(handle, &state, step, (ckptd_save_options){.files = files, .file_count = count});
}

Test(side_files, they_are_copied_at_the_call_listed_and_read_back)
{
    char text[] = "{\"a\":1}";
    char *big = calloc(1, 9 * MIB);
    big[9 * MIB - 1] = 'z';
    const ckptd_file files[] = {{"config.json", text, 7}, {"empty", NULL, 0}, {"é", big, 9 * MIB}};
    save_files(1, files, 3);
    text[0] = big[9 * MIB - 1] = 'x';

    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    cr_assert(tamper_holds("run/000001-step-1/config.json", "{\"a\":1}"));
    for (size_t i = 0; i < 3; i++) {
        cr_assert_str_eq(ckptd_reader_file(reader, i)->name, files[i].name);
        cr_assert_eq(ckptd_reader_file(reader, i)->size_bytes, files[i].size_bytes);
        MUST(ckptd_reader_read_file(reader, files[i].name, (void *)files[i].data, &fixture_error));
    }
    cr_assert(text[0] == '{' && big[9 * MIB - 1] == 'z');
    cr_assert_null(ckptd_reader_file(reader, 3));
    MUST_FAIL(ckptd_reader_read_file(reader, "manifest.json", big, &fixture_error),
              CKPTD_ERR_MISMATCH, "no side file 'manifest.json'");
    ckptd_reader_close(reader);
    job_expect_run("run", &state, "1");
    free(big);
}

Test(side_files, a_changed_or_missing_one_is_damage)
{
    const ckptd_file file = {"state.json", "abcd", 4};
    save_files(1, &file, 1);
    job_wait(handle);
    ckptd_reader *reader = NULL;
    char text[4];
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    tamper_flip("run/000001-step-1/state.json", 2);
    MUST_FAIL(job_verify("run"), CKPTD_ERR_DAMAGED, "state.json");
    MUST_FAIL(ckptd_reader_read_file(reader, file.name, text, &fixture_error), CKPTD_ERR_DAMAGED,
              "state.json");
    ckptd_reader_close(reader);
    tamper_remove("run/000001-step-1/state.json");
    MUST_FAIL(job_verify("run"), CKPTD_ERR_DAMAGED, "state.json");
}

Test(side_files, a_save_in_memory_keeps_its_own)
{
    const ckptd_file file = {"state.json", "held", 4};
    job_save_with(handle, &state, 1,
                  (ckptd_save_options){.files = &file, .file_count = 1, .memory_only = 1});
    MUST(job_verify("run"));
    cr_assert(tamper_holds("run/000001-step-1/state.json", "held"));
}

static ckptd_code try_files(const ckptd_file *files, size_t count)
{
    const ckptd_save_options options = {
        .struct_size = sizeof options, .files = files, .file_count = count};
    return ckptd_save(handle, 1, NULL, 0, &options, NULL, &fixture_error);
}

Test(side_files, bad_ones_are_refused_before_anything_is_saved)
{
    static const char *const names[] = {"", "manifest.json", "rank-1", ".hidden", "../up", NULL};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        MUST_FAIL(try_files(&(ckptd_file){names[i], "x", 1}, 1), CKPTD_ERR_INVALID, "side file");
    }
    const ckptd_file twins[] = {{"a", "x", 1}, {"a", "y", 1}};
    MUST_FAIL(try_files(twins, 2), CKPTD_ERR_INVALID, "'a'");
    MUST_FAIL(try_files(&(ckptd_file){"a", NULL, 1}, 1), CKPTD_ERR_INVALID, "'a'");
    MUST_FAIL(try_files(&(ckptd_file){"a", "x", CKPTD_MAX_FILE_BYTES + 1}, 1), CKPTD_ERR_LIMIT,
              "64");
    MUST_FAIL(try_files(twins, CKPTD_MAX_FILES + 1), CKPTD_ERR_LIMIT, "side files");
    cr_assert_eq(job_stats(handle).saves_accepted, 0);
}
