/* Paths, modes, struct sizes and bad arguments to the library. */
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/integration/suite.h"
#include "tests/support/c/tamper.h"

TestSuite(arguments, .init = suite_begin, .fini = suite_end, .timeout = TEST_LIMIT_S);

static void expect_mode(const char *path, mode_t mode)
{
    struct stat status;
    cr_assert_eq(stat(path, &status), 0, "%s is missing", path);
    cr_assert_eq(status.st_mode & 0777, mode, "%s has mode %o", path, status.st_mode & 0777);
}

Test(arguments, files_get_the_umask_of_the_client_not_of_the_daemon)
{
    umask(077);
    fixture_start_daemon(NULL, NULL);
    umask(007);
    ckptd *handle = job_open("run", NULL);
    job_save(handle, &state, 1);
    job_close(handle);
    expect_mode("run/000001-step-1", 0770);
    expect_mode("run/000001-step-1/manifest.json", 0660);
    expect_mode("run/000001-step-1/rank-00000.jsonl", 0660);
    expect_mode("run/000001-step-1/rank-00000-00000.pack", 0660);
}

Test(arguments, a_relative_path_keeps_its_meaning_after_chdir)
{
    ckptd *handle = job_open("runs/deep/a", NULL);
    cr_assert(mkdir("elsewhere", 0700) == 0 && chdir("elsewhere") == 0);
    job_save(handle, &state, 1);
    job_expect_latest(handle, &state, 1);
    job_close(handle);
    job_expect_steps("../runs/deep/a", "1");
    cr_assert_neq(access("runs", F_OK), 0);
}

Test(arguments, paths_that_are_no_directory)
{
    ckptd *handle = NULL;
    ckptd_listing *listing = NULL;
    MUST_FAIL(ckptd_open("s3://bucket/run", NULL, &handle, &fixture_error), CKPTD_ERR_UNSUPPORTED,
              "is a URL");
    MUST_FAIL(ckptd_list("gs://bucket/run", &listing, &fixture_error), CKPTD_ERR_UNSUPPORTED,
              "is a URL");
    cr_assert_neq(access("s3:", F_OK), 0);
    MUST_FAIL(ckptd_open("", NULL, &handle, &fixture_error), CKPTD_ERR_INVALID, "empty");
    cr_assert_eq(ckptd_open(NULL, NULL, &handle, NULL), CKPTD_ERR_INVALID);
    tamper_write("plain", "x", 1);
    cr_assert_neq(ckptd_open("plain", NULL, &handle, &fixture_error), CKPTD_OK);
    MUST_HOLD(fixture_error.message, "plain: Not a directory");
    cr_assert_null(handle);
}

Test(arguments, options_from_older_and_newer_headers)
{
    struct {
        ckptd_options known;
        uint64_t added;
    } newer = {job_options(), 1};
    ckptd *handle = NULL;
    newer.known.struct_size = 0;
    MUST_FAIL(ckptd_open("run", &newer.known, &handle, &fixture_error), CKPTD_ERR_INVALID,
              "struct_size");
    newer.known.struct_size = sizeof newer;
    MUST_FAIL(ckptd_open("run", &newer.known, &handle, &fixture_error), CKPTD_ERR_UNSUPPORTED,
              "sets a field");
    newer.added = 0;
    job_close(job_open("run", &newer.known));

    ckptd_options older = job_options();
    older.world_size = CKPTD_MAX_RANKS + 1;
    MUST_FAIL(ckptd_open("run", &older, &handle, &fixture_error), CKPTD_ERR_LIMIT, "world_size");
    older.world_size = 0;
    older.epoch = 8; /* refused, if it is seen */
    older.struct_size = offsetof(ckptd_options, epoch);
    handle = job_open("run", &older);
    ckptd_stats stats = {.struct_size = offsetof(ckptd_stats, saves_accepted),
                         .saves_accepted = 77};
    ckptd_get_stats(handle, &stats);
    cr_assert(stats.epoch == 2 && stats.saves_accepted == 77);
    job_close(handle);
}

Test(arguments, an_array_of_tensors_has_the_stride_of_its_struct_size)
{
    struct {
        ckptd_tensor known;
        uint64_t added;
    } newer[] = {{state.items[0], 0}, {state.items[1], 0}};
    ckptd *handle = job_open("run", NULL);
    state_fill(&state, 1);
    newer[0].known.struct_size = sizeof *newer;
    MUST_FAIL(ckptd_save(handle, 1, &newer->known, 2, NULL, NULL, &fixture_error),
              CKPTD_ERR_INVALID, "another struct_size");
    newer[1].known.struct_size = sizeof *newer;
    MUST(ckptd_save(handle, 1, &newer->known, 2, NULL, NULL, &fixture_error));
    job_expect_latest(handle, &state, 1);
    job_close(handle);
}

/* Saves the state with one field of its second tensor changed. */
#define MUST_REFUSE(change, code, words)                                                    \
    do {                                                                                    \
        ckptd_tensor pair[] = {state.items[0], state.items[1]};                             \
        pair[1].change;                                                                     \
        MUST_FAIL(ckptd_save(handle, 1, pair, 2, NULL, NULL, &fixture_error), code, words); \
    } while (0)

Test(arguments, a_bad_save_is_refused_whole_and_the_handle_goes_on)
{
    ckptd *handle = job_open("run", NULL);
    MUST_REFUSE(name = "weight", CKPTD_ERR_INVALID, "two tensors are called 'weight'");
    MUST_REFUSE(name = NULL, CKPTD_ERR_INVALID, "no name");
    MUST_REFUSE(name = "\xff", CKPTD_ERR_INVALID, "not UTF-8");
    MUST_REFUSE(size_bytes = 79, CKPTD_ERR_INVALID, "'bias': its size is given as 79");
    MUST_REFUSE(data = NULL, CKPTD_ERR_INVALID, "'bias': its data is NULL");
    MUST_REFUSE(shape = NULL, CKPTD_ERR_INVALID, "no shape");
    MUST_REFUSE(dtype = (ckptd_dtype)256, CKPTD_ERR_INVALID, "256 is no dtype");
    MUST_REFUSE(ndim = CKPTD_MAX_DIMS + 1, CKPTD_ERR_LIMIT, "65 dimensions");
    MUST_REFUSE(flags = 2, CKPTD_ERR_UNSUPPORTED, "flags");
    MUST_REFUSE(alias_of = "ghost", CKPTD_ERR_INVALID, "not in the save");
    MUST_REFUSE(alias_of = "bias", CKPTD_ERR_INVALID, "an alias itself");
    MUST_FAIL(ckptd_save(handle, -1, NULL, 0, NULL, NULL, &fixture_error), CKPTD_ERR_INVALID, "-1");
    MUST_FAIL(ckptd_wait(handle, 1, &fixture_error), CKPTD_ERR_INVALID, "no ticket 1");
    cr_assert_eq(job_save(handle, &state, 2), 1);
    job_close(handle);
    job_expect_steps("run", "2");
}

Test(arguments, a_forked_child_can_neither_use_nor_end_the_handle)
{
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    const pid_t pid = fork();
    if (pid == 0) {
        _exit(ckptd_save(handle, 2, NULL, 0, NULL, NULL, NULL) != CKPTD_ERR_CLOSED ||
              ckptd_close(handle, NULL) != CKPTD_OK);
    }
    cr_assert_eq(fixture_signal(pid, 0), 0);
    job_save(handle, &state, 3);
    job_close(handle);
    job_expect_steps("run", "1 3");
}
