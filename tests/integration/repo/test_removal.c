/* Removals that queue behind saves, and checkpoints that go while they are read. */
#include <sys/stat.h>
#include <unistd.h>

#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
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

TestSuite(removals, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static ckptd_ticket queue(ckptd_removal asked)
{
    ckptd_ticket ticket = 0;
    asked.struct_size = sizeof asked;
    MUST(ckptd_remove(handle, &asked, &ticket, &fixture_error));
    return ticket;
}

static ckptd_code remove_now(ckptd_removal asked)
{
    return ckptd_wait(handle, queue(asked), &fixture_error);
}

static void save_labelled(int64_t step, const char *const *labels, size_t count)
{
    job_save_with(handle, &state, step,
                  (ckptd_save_options){.labels = labels, .label_count = count});
}

static bool exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

Test(removals, one_waits_behind_earlier_saves_and_takes_the_labels_along)
{
    save_labelled(1, COMMAND("old"), 1);
    job_wait(handle);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 2);
    const ckptd_ticket ticket = queue((ckptd_removal){.step = 1});
    EVENTUALLY(fixture_status_has("\"queued\":2"));
    job_expect_steps("run", "1");
    failpoint_clear(FAILPOINT_STALL);
    MUST(ckptd_wait(handle, ticket, &fixture_error));
    job_expect_run("run", &state, "2");
    cr_assert_not(exists("run/old"));
    cr_assert_eq(job_stats(handle).saves_accepted, 2);
}

Test(removals, a_label_goes_alone_or_with_a_checkpoint_that_has_no_other)
{
    save_labelled(1, COMMAND("a"), 1);
    save_labelled(2, COMMAND("b", "c"), 2);
    job_save(handle, &state, 3);
    queue((ckptd_removal){.label = "a"});
    MUST(remove_now((ckptd_removal){.label = "b", .with_checkpoint = 1}));
    cr_assert(!exists("run/a") && !exists("run/b") && exists("run/c"));
    job_expect_steps("run", "1 2 3");
    MUST(remove_now((ckptd_removal){.label = "c", .with_checkpoint = 1}));
    job_expect_steps("run", "1 3");
}

Test(removals, what_is_absent_or_foreign_is_fine_and_untouched)
{
    MUST(remove_now((ckptd_removal){.step = 5}));
    tamper_write("run/notes", "mine", 4);
    MUST(remove_now((ckptd_removal){.label = "notes", .with_checkpoint = 1}));
    cr_assert(tamper_holds("run/notes", "mine"));
    const ckptd_removal outside = {.struct_size = sizeof outside, .label = "../notes"};
    MUST_FAIL(ckptd_remove(handle, &outside, NULL, &fixture_error), CKPTD_ERR_INVALID, "label");
    MUST_FAIL(ckptd_remove(handle, NULL, NULL, &fixture_error), CKPTD_ERR_INVALID, "NULL");
}

Test(removals, the_last_whole_checkpoint_stays)
{
    job_save(handle, &state, 1);
    MUST_FAIL(remove_now((ckptd_removal){.step = 1}), CKPTD_ERR_INVALID, "last whole checkpoint");
    job_commit(handle, &state, 2);
    tamper_remove("run/000002-step-2/rank-00000-00000.pack");
    MUST_FAIL(remove_now((ckptd_removal){.step = 1}), CKPTD_ERR_INVALID, "last whole checkpoint");
    job_expect_steps("run", "1 2");
}

static void save_named(int64_t step, const char *name)
{
    job_save_with(handle, &state, step, (ckptd_save_options){.name = name});
}

Test(removals, a_release_frees_the_name_and_prunes_only_what_has_none)
{
    const char *names[] = {"best", "b", "c", "d", "e"};
    for (size_t i = 0; i < 5; i++) {
        save_named((int64_t)i + 1, names[i]);
    }
    for (size_t i = 1; i < 4; i++) {
        MUST(remove_now(
            (ckptd_removal){.label = names[i], .releases = 1, .keep_last = 2, .keep_every = 2}));
    }
    job_expect_steps("run", "1 2 4 5");
    cr_assert(exists("run/best") && exists("run/000002-step-2") && !exists("run/d"));
    MUST(remove_now((ckptd_removal){.label = "e", .releases = 1, .displaced = 1}));
    job_expect_steps("run", "1 5");
    MUST(remove_now((ckptd_removal){.label = "e", .releases = 1}));
    cr_assert(exists("run/000005-step-5") && !exists("run/e"));
    const ckptd_removal nameless = {.struct_size = sizeof nameless, .releases = 1};
    MUST_FAIL(ckptd_remove(handle, &nameless, NULL, &fixture_error), CKPTD_ERR_INVALID, "label");
}

Test(removals, a_release_by_a_job_without_a_lineage_deletes_nothing)
{
    job_save(handle, &state, 1);
    save_named(2, "b");
    save_named(3, "c");
    job_close(handle);
    handle = job_open("run", NULL);
    MUST(remove_now((ckptd_removal){.label = "b", .releases = 1}));
    job_expect_steps("run", "1 2 3");
    cr_assert_not(exists("run/b"));
}

Test(removals, another_lineage_is_out_of_reach)
{
    job_save(handle, &state, 10);
    job_save(handle, &state, 20);
    job_close(handle);
    handle = job_open("run", NULL);
    job_save(handle, &state, 10);
    job_save(handle, &state, 11);
    queue((ckptd_removal){.step = 20});
    MUST(remove_now((ckptd_removal){.step = 10}));
    job_expect_steps("run", "10 20 11");
}

Test(removals, one_is_cancelled_by_a_save_before_it_that_fails)
{
    job_save(handle, &state, 1);
    job_commit(handle, &state, 2);
    failpoint_set(FAILPOINT_FULL, 0);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 3);
    const ckptd_ticket behind = queue((ckptd_removal){.step = 1});
    EVENTUALLY(fixture_status_has("\"queued\":2"));
    failpoint_clear(FAILPOINT_STALL);
    MUST_FAIL(ckptd_wait(handle, behind, &fixture_error), CKPTD_ERR_INTERRUPTED, "cancelled");
    MUST_FAIL(remove_now((ckptd_removal){.step = 1}), CKPTD_ERR_INTERRUPTED, "cancelled");
    job_expect_steps("run", "1 2");

    MUST_FAIL(ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_NO_SPACE, "step 3");
    MUST(remove_now((ckptd_removal){.step = 1}));
    job_expect_steps("run", "2");
}

Test(removals, more_than_the_queue_holds_wait_their_turn)
{
    job_save(handle, &state, 0);
    job_save(handle, &state, 1);
    for (int64_t step = 100; step >= 1; step--) {
        queue((ckptd_removal){.step = step});
    }
    job_wait(handle);
    job_expect_steps("run", "0");
}

Test(removals, a_reader_whose_checkpoint_is_removed_fails_cleanly_and_moves_to_the_latest)
{
    job_save(handle, &state, 1);
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.hooks = fixture_hooks();
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", &options, &reader, &fixture_error));
    job_save(handle, &state, 2);
    queue((ckptd_removal){.step = 1});
    job_close(handle);
    handle = NULL;
    state_fill(&state, -1);
    MUST_FAIL(ckptd_reader_read(reader, state.items, state.count, &fixture_error),
              CKPTD_ERR_NOT_FOUND, "removed while it was being read");
    MUST(ckptd_reader_fall_back(reader, &fixture_error));
    MUST_HOLD(fixture_warnings, "Reading the latest checkpoint instead");
    MUST(ckptd_reader_read(reader, state.items, state.count, &fixture_error));
    cr_assert(state_holds(&state, 2));
    ckptd_reader_close(reader);
}

Test(removals, a_named_checkpoint_that_is_deleted_is_not_swapped_for_another)
{
    job_save(handle, &state, 1);
    job_save(handle, &state, 2);
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run/000002-step-2", NULL, &reader, &fixture_error));
    tamper_remove("run/000002-step-2");
    MUST_FAIL(ckptd_reader_read(reader, state.items, state.count, &fixture_error),
              CKPTD_ERR_NOT_FOUND, "removed while it was being read");
    MUST_FAIL(ckptd_reader_fall_back(reader, &fixture_error), CKPTD_ERR_NOT_FOUND, "removed");
    ckptd_reader_close(reader);
}

Test(removals, a_reader_beside_a_job_that_prunes_gets_one_whole_step_each_time)
{
    job_close(handle);
    ckptd_options options = job_options();
    options.keep_last = 1;
    handle = job_open("run", &options);
    job_commit(handle, &state, 0);
    for (int64_t step = 1; step <= 30; step++) {
        ckptd_read_options reading = CKPTD_READ_OPTIONS_INIT;
        reading.hooks = fixture_hooks();
        ckptd_reader *reader = NULL;
        MUST(ckptd_reader_open("run", &reading, &reader, &fixture_error));
        job_save(handle, &state, step);
        while (ckptd_save_state(handle, (ckptd_ticket)step + 1) != CKPTD_DURABLE) {
            while (ckptd_reader_read(reader, state.items, state.count, &fixture_error) !=
                   CKPTD_OK) {
                MUST(ckptd_reader_fall_back(reader, &fixture_error));
            }
            cr_assert(state_holds(&state, ckptd_reader_info(reader)->step));
        }
        ckptd_reader_close(reader);
    }
    cr_assert_null(strstr(fixture_warnings, "damaged"), "%s", fixture_warnings);
}

Test(removals, one_does_not_overtake_a_save_in_memory)
{
    job_commit(handle, &state, 1);
    job_commit(handle, &state, 2);
    job_save_in_memory(handle, &state, 3);
    MUST(remove_now((ckptd_removal){.step = 2}));
    job_expect_run("run", &state, "1 3");
}
