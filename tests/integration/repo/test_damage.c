/* A damaged file is an error that names it, and never a wrong load. */
#include <unistd.h>

#include "tests/integration/suite.h"
#include "tests/support/c/tamper.h"

#define OLDER "run/000001-step-1"
#define NEWER "run/000002-step-2"
#define MANIFEST "/manifest.json"
#define INDEX "/rank-00000.jsonl"
#define PACK "/rank-00000-00000.pack"

static ckptd *handle;

static void begin(void)
{
    suite_begin();
    handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    job_commit(handle, &state, 2);
    job_close(handle); /* its slots would serve the restores */
    handle = job_open("run", NULL);
}

static void end(void)
{
    suite_close_and_end(handle);
}

TestSuite(damage, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static ckptd_code restore(bool step_two)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.has_step = step_two;
    options.step = 2;
    return ckptd_restore(handle, state.items, state.count, &options, NULL, &fixture_error);
}

static void expect_noticed(const char *path)
{
    MUST_FAIL(restore(true), CKPTD_ERR_DAMAGED, path);
    MUST_FAIL(job_verify(NEWER), CKPTD_ERR_DAMAGED, path);
    fixture_warnings[0] = '\0';
    job_expect_latest(handle, &state, 1);
    MUST_HOLD(fixture_warnings, path);
    MUST_HOLD(fixture_warnings, "older checkpoint of step 1");
}

static void spoil_in_every_way(const char *path)
{
    buffer sound = tamper_read(path);
    tamper_flip(path, (off_t)sound.size / 2);
    expect_noticed(path);
    const size_t sizes[] = {0, sound.size / 2, sound.size - 1, sound.size + 1};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        tamper_write(path, sound.data, sizes[i]);
        expect_noticed(path);
    }
    cr_assert_eq(unlink(path), 0);
    expect_noticed(path);
    tamper_write(path, sound.data, sound.size);
    job_expect_latest(handle, &state, 2);
    MUST(job_verify(NEWER));
    buffer_free(&sound);
}

Test(damage, manifest)
{
    spoil_in_every_way(NEWER MANIFEST);
}

Test(damage, index)
{
    spoil_in_every_way(NEWER INDEX);
}

Test(damage, pack)
{
    spoil_in_every_way(NEWER PACK);
}

Test(damage, a_sound_index_from_another_checkpoint)
{
    buffer other = tamper_read(OLDER INDEX);
    tamper_write(NEWER INDEX, other.data, other.size);
    expect_noticed(NEWER INDEX);
    buffer_free(&other);
}

Test(damage, a_chunk_names_its_tensor_and_spares_the_others)
{
    tamper_flip(NEWER PACK, 1000);
    MUST_FAIL(restore(true), CKPTD_ERR_DAMAGED, "'weight'");
    MUST_HOLD(fixture_error.message, "partly overwritten");
    MUST_FAIL(job_verify(NEWER), CKPTD_ERR_DAMAGED, "'weight'");
    int64_t step = 0;
    MUST(ckptd_restore(handle, &state.items[1], 1, NULL, &step, &fixture_error));
    cr_assert_eq(step, 2);
}

Test(damage, a_run_that_is_all_damaged_is_not_an_empty_one)
{
    tamper_flip(OLDER MANIFEST, 50);
    tamper_flip(NEWER PACK, 1000);
    MUST_FAIL(restore(false), CKPTD_ERR_DAMAGED, "every checkpoint in run");
    ckptd_listing *listing = NULL;
    MUST(ckptd_list("run", &listing, &fixture_error));
    cr_assert_eq(ckptd_listing_get(listing, 0)->status, CKPTD_ERR_DAMAGED);
    MUST_HOLD(ckptd_listing_get(listing, 0)->problem, OLDER MANIFEST);
    ckptd_listing_free(listing);

    job_close(handle);
    handle = job_open("fresh", NULL);
    MUST_FAIL(restore(false), CKPTD_ERR_EMPTY, "fresh");
}

Test(damage, a_newer_format_is_not_skipped)
{
    tamper_edit(NEWER MANIFEST, "\"version\":2", "\"version\":3");
    state_fill(&state, 99);
    MUST_FAIL(restore(false), CKPTD_ERR_UNSUPPORTED, "upgrade ckptd");
    cr_assert(state_holds(&state, 99));
}
