/* Slots, back-pressure, timeouts and interruption. A stopped daemon stands for a slow disk. */
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"

static pid_t daemon_pid;
static bool interrupting;

static void begin(void)
{
    suite_begin();
    daemon_pid = fixture_start_daemon(NULL, "--memory", "256M", NULL);
}

TestSuite(waiting, .init = begin, .fini = suite_end, .timeout = TEST_LIMIT_S);

/* Gives a handle whose two slots hold steps 1 and 2, which the stopped daemon has not read. */
static ckptd *fill_both_slots(const ckptd_options *options)
{
    ckptd *handle = job_open("run", options);
    ckptd_code code = CKPTD_ERR_TIMEOUT;
    while (code == CKPTD_ERR_TIMEOUT) { /* a short timeout is meant for later */
        code = ckptd_prepare(handle, state.items, state.count, 0, &fixture_error);
    }
    MUST(code);
    fixture_signal(daemon_pid, SIGSTOP);
    cr_assert_eq(job_save(handle, &state, 1), 1);
    cr_assert_eq(job_save(handle, &state, 2), 2);
    return handle;
}

static void resume_and_expect_both(ckptd *handle)
{
    fixture_signal(daemon_pid, SIGCONT);
    while (ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error) == CKPTD_ERR_TIMEOUT) {
    }
    cr_assert_eq(ckptd_save_state(handle, 1), CKPTD_DURABLE);
    job_expect_latest(handle, &state, 2);
    job_close(handle);
    job_expect_steps("run", "1 2");
}

static void expect_third_save_refused(ckptd *handle, ckptd_code code, const char *words)
{
    ckptd_ticket ticket = 99;
    MUST_FAIL(ckptd_save(handle, 3, state.items, state.count, NULL, &ticket, &fixture_error), code,
              words);
    MUST_HOLD(fixture_error.message, "step 3 was not saved");
    cr_assert_eq(ticket, 0);
}

Test(waiting, save_returns_while_the_daemon_is_stopped_and_a_slot_is_free)
{
    ckptd *handle = fill_both_slots(NULL);
    MUST(ckptd_fence(handle, &fixture_error));
    cr_assert_eq(ckptd_save_state(handle, 2), CKPTD_STAGED);
    cr_assert_eq(ckptd_save_state(handle, 3), CKPTD_UNKNOWN);
    const ckptd_stats stats = job_stats(handle);
    cr_assert(stats.saves_accepted == 2 && stats.saves_durable == 0 && stats.busy_waits == 0);
    job_expect_steps("run", "");
    state_fill(&state, 99);
    resume_and_expect_both(handle);
}

Test(waiting, small_saves_need_no_answer_from_the_daemon_even_unprepared)
{
    ckptd *handle = job_open("run", NULL);
    fixture_signal(daemon_pid, SIGSTOP);
    job_save(handle, &state, 1);
    job_save(handle, &state, 2);
    resume_and_expect_both(handle);
}

/* A save polls the hook only while it waits. */
static int resume_daemon_if_asked(void *user)
{
    (void)user;
    if (interrupting) {
        kill(daemon_pid, SIGCONT);
    }
    return 0;
}

Test(waiting, back_pressure_is_counted_and_warned_about)
{
    ckptd_options options = job_options();
    options.hooks.interrupted = resume_daemon_if_asked;
    ckptd *handle = fill_both_slots(&options);
    cr_assert_null(strstr(fixture_warnings, "busy"));
    interrupting = true;
    job_save(handle, &state, 3);
    cr_assert_eq(ckptd_save_state(handle, 1), CKPTD_DURABLE);
    const ckptd_stats stats = job_stats(handle);
    cr_assert(stats.busy_waits == 1 && stats.busy_wait_ns > 0);
    MUST_HOLD(fixture_warnings, "every slot is busy");
    job_expect_latest(handle, &state, 3);
    job_close(handle);
    job_expect_steps("run", "1 2 3");
}

Test(waiting, a_timeout_says_what_was_awaited_and_loses_nothing)
{
    ckptd_options options = job_options();
    options.timeout_ms = 700;
    ckptd *handle = fill_both_slots(&options);
    MUST_FAIL(ckptd_wait(handle, 1, &fixture_error), CKPTD_ERR_TIMEOUT, "to become durable");
    expect_third_save_refused(handle, CKPTD_ERR_TIMEOUT, "slot");
    resume_and_expect_both(handle);
}

static int interrupt_if_asked(void *user)
{
    (void)user;
    return interrupting;
}

Test(waiting, the_hook_interrupts_waits_and_reads)
{
    ckptd_options options = job_options();
    options.hooks.interrupted = interrupt_if_asked;
    ckptd *handle = fill_both_slots(&options);
    interrupting = true;
    MUST_FAIL(ckptd_wait(handle, 2, &fixture_error), CKPTD_ERR_INTERRUPTED, "interrupted");
    expect_third_save_refused(handle, CKPTD_ERR_INTERRUPTED, "interrupted");
    cr_assert_eq(ckptd_restore(handle, state.items, state.count, NULL, NULL, NULL),
                 CKPTD_ERR_INTERRUPTED);
    interrupting = false;
    resume_and_expect_both(handle);
}

/* The sum of the inodes of this process's memfds, which changes if a slot is replaced. */
static uint64_t identify_slots(void)
{
    uint64_t sum = 0;
    for (int fd = 0; fd < 256; fd++) {
        struct stat status;
        sum += fcntl(fd, F_GET_SEALS) >= 0 && fstat(fd, &status) == 0 ? status.st_ino : 0;
    }
    return sum;
}

Test(waiting, slots_are_reused_and_grow_with_the_state)
{
    ckptd *handle = job_open("run", NULL);
    MUST(ckptd_prepare(handle, state.items, state.count, 0, &fixture_error));
    const uint64_t slots = identify_slots();
    cr_assert_neq(slots, 0);
    for (int64_t step = 1; step <= 5; step++) {
        job_save(handle, &state, step);
    }
    cr_assert_eq(identify_slots(), slots);
    cr_assert_eq(job_stats(handle).slots, 2);

    state_add(&state, "moments", CKPTD_FLOAT32, 5 * MIB);
    cr_assert_lt(job_stats(handle).slot_bytes, 20 * MIB);
    job_save(handle, &state, 6);
    job_save(handle, &state, 7);
    cr_assert_gt(job_stats(handle).slot_bytes, 20 * MIB);
    job_expect_latest(handle, &state, 7);
    job_close(handle);
    job_expect_steps("run", "1 2 3 4 5 6 7");
}

Test(waiting, the_budget_allows_one_slot_or_only_windows)
{
    ckptd *handle = job_open("run", NULL);
    MUST(ckptd_prepare(handle, state.items, state.count, GIB, &fixture_error));
    cr_assert(job_stats(handle).windowed && job_stats(handle).slot_bytes <= 256 * MIB);
    MUST(ckptd_prepare(handle, state.items, state.count, 140 * MIB, &fixture_error));
    cr_assert(job_stats(handle).slots == 1 && !job_stats(handle).windowed);
    MUST_HOLD(fixture_warnings, "only one slot");
    job_save(handle, &state, 1);
    job_save(handle, &state, 2);
    job_expect_latest(handle, &state, 2);
    job_close(handle);
}
