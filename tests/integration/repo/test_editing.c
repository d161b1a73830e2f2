/* ckptd_delete, ckptd_copy, ckptd_label and ckptd_unlabel, beside an open handle. The tests of
 * ckptctl cover their rules. */
#include <unistd.h>

#include "tests/integration/suite.h"

static ckptd *handle;

static void begin(void)
{
    suite_begin();
    handle = suite_open_keeping(2);
    job_commit(handle, &state, 1);
}

static void end(void)
{
    suite_close_and_end(handle);
}

TestSuite(editing, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

Test(editing, each_waits_for_the_saves_under_way_and_needs_no_options)
{
    job_save(handle, &state, 2);
    MUST(ckptd_label("run", "good", NULL, NULL, &fixture_error));
    job_expect_run("run/good", &state, "2");
    job_save(handle, &state, 3);
    MUST(ckptd_copy("run", "copy", NULL, NULL, &fixture_error));
    job_expect_run("copy", &state, "3");
    job_commit(handle, &state, 4);
    job_expect_steps("run", "2 3 4");
    MUST(ckptd_delete("run/good", NULL, NULL, &fixture_error));
    job_expect_run("run", &state, "3 4");
    cr_assert_eq(ckptd_unlabel("run", "good", NULL), CKPTD_ERR_NOT_FOUND);
}

Test(editing, a_deleted_checkpoint_is_listed_with_the_labels_that_it_had)
{
    job_commit(handle, &state, 2);
    MUST(ckptd_label("run", "good", NULL, NULL, &fixture_error));
    ckptd_delete_options options = CKPTD_DELETE_OPTIONS_INIT;
    options.step = 2;
    options.has_step = 1;
    ckptd_listing *deleted = NULL;
    cr_assert_eq(ckptd_delete("run", &options, &deleted, NULL), CKPTD_ERR_INVALID);
    cr_assert_null(deleted);
    options.force = 1;
    MUST(ckptd_delete("run", &options, &deleted, &fixture_error));
    const ckptd_info *info = ckptd_listing_get(deleted, 0);
    cr_assert(ckptd_listing_count(deleted) == 1 && info->step == 2 && info->label_count == 1);
    ckptd_listing_free(deleted);
    job_commit(handle, &state, 3);
    job_expect_run("run", &state, "1 3");
}

Test(editing, bad_arguments_change_nothing)
{
    cr_expect_eq(ckptd_delete(NULL, NULL, NULL, NULL), CKPTD_ERR_INVALID);
    cr_expect_eq(ckptd_copy(NULL, "copy", NULL, NULL, NULL), CKPTD_ERR_INVALID);
    cr_expect_eq(ckptd_copy("run", NULL, NULL, NULL, NULL), CKPTD_ERR_INVALID);
    cr_expect_eq(ckptd_label(NULL, "good", NULL, NULL, NULL), CKPTD_ERR_INVALID);
    cr_expect_eq(ckptd_label("run", NULL, NULL, NULL, NULL), CKPTD_ERR_INVALID);
    cr_expect_eq(ckptd_unlabel(NULL, "good", NULL), CKPTD_ERR_INVALID);
    cr_expect_eq(ckptd_unlabel("run", NULL, NULL), CKPTD_ERR_INVALID);
    ckptd_delete_options options = CKPTD_DELETE_OPTIONS_INIT;
    options.name_count = 1;
    cr_expect_eq(ckptd_delete("run", &options, NULL, NULL), CKPTD_ERR_INVALID);
    options.names = (const char *[]){"../run/000001-step-1"};
    cr_expect_eq(ckptd_delete("run", &options, NULL, NULL), CKPTD_ERR_INVALID);
    job_expect_run("run", &state, "1");
}

static void note_progress(void *done, uint64_t done_bytes, uint64_t total_bytes)
{
    cr_expect_leq(done_bytes, total_bytes);
    *(uint64_t *)done = done_bytes;
}

static int has_begun(void *done)
{
    return *(uint64_t *)done > 0;
}

Test(editing, an_interrupted_copy_leaves_not_even_its_folders)
{
    uint64_t done_bytes = 0;
    ckptd_copy_options options = CKPTD_COPY_OPTIONS_INIT;
    options.hooks = (ckptd_hooks){NULL, has_begun, note_progress, &done_bytes};
    cr_assert_eq(ckptd_copy("run", "new/run/", &options, NULL, NULL), CKPTD_ERR_INTERRUPTED);
    cr_assert_neq(access("new", F_OK), 0);
}
