/* Host tensors that are copied between a save and its fence. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
#include "tests/support/c/failpoints.h"

static ckptd *handle;

/* Of "weight", "bias", "wide" and "tail", all but the second are deferred. */
enum { BIAS = 1, WIDE = 2, TAIL = 3 };

static void begin(void)
{
    suite_begin_with_failpoints();
    state_add(&state, "wide", CKPTD_UINT8, 3 * MIB + 7);
    state_add(&state, "tail", CKPTD_UINT8, 64);
    for (size_t i = 0; i < state.count; i++) {
        state.items[i].flags = i == BIAS ? 0 : CKPTD_DEFERRED;
    }
}

static void end(void)
{
    suite_close_and_end(handle);
}

TestSuite(deferred, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void fence(void)
{
    MUST(ckptd_fence(handle, &fixture_error));
}

static ckptd_code save_as_it_is(int64_t step, ckptd_ticket *ticket)
{
    return ckptd_save(handle, step, state.items, state.count, NULL, ticket, &fixture_error);
}

static void close_and_expect(const char *steps)
{
    ckptd *closing = handle;
    handle = NULL;
    job_close(closing);
    job_expect_run("run", &state, steps);
}

static bool a_slot_holds_the_tail(void)
{
    off_t offset = 0;
    for (size_t i = 0; i < TAIL; i++) {
        offset += (off_t)size_round_up(state.items[i].size_bytes, 64);
    }
    char bytes[64];
    for (int fd = 0; fd < 256; fd++) {
        if (fcntl(fd, F_GET_SEALS) > F_SEAL_SEAL && pread(fd, bytes, sizeof bytes, offset) > 0 &&
            memcmp(bytes, state.items[TAIL].data, sizeof bytes) == 0) {
            return true;
        }
    }
    return false;
}

Test(deferred, the_copy_needs_no_fence_but_the_daemon_gets_it_only_from_one)
{
    handle = job_open("run", NULL);
    const ckptd_ticket ticket = job_save(handle, &state, 1);
    memset(state.items[BIAS].data, 0, state.items[BIAS].size_bytes);
    EVENTUALLY(a_slot_holds_the_tail());
    EVENTUALLY(fixture_status_has("\"last_accepted_step\":1,\"last_staged_step\":null"));
    cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_ACCEPTED);
    fence();
    cr_assert_neq(ckptd_save_state(handle, ticket), CKPTD_ACCEPTED);
    state_fill(&state, 99);
    close_and_expect("1");
}

Test(deferred, a_fence_at_once_finishes_the_copy_with_a_team)
{
    ckptd_options options = job_options();
    options.threads = 4;
    state_add_large(&state);
    state.items[state.count - 1].flags = CKPTD_DEFERRED;
    handle = job_open("run", &options);
    for (int64_t step = 1; step <= 2; step++) {
        job_save(handle, &state, step);
        fence();
        for (size_t i = state.count; i-- > 0;) {
            ((char *)state.items[i].data)[state.items[i].size_bytes - 1] ^= 1;
        }
    }
    close_and_expect("1 2");
}

static void expect_fenced(ckptd_ticket ticket)
{
    cr_assert_neq(ckptd_save_state(handle, ticket), CKPTD_ACCEPTED);
}

Test(deferred, every_other_use_of_the_run_implies_a_fence)
{
    handle = job_open("run", NULL);
    ckptd_ticket ticket = job_save(handle, &state, 1);
    job_wait(handle);
    expect_fenced(ticket);

    ticket = job_save(handle, &state, 2);
    ckptd_flush(handle);
    expect_fenced(ticket);

    ticket = job_save(handle, &state, 3);
    ckptd_removal removal = CKPTD_REMOVAL_INIT;
    removal.step = 1;
    MUST(ckptd_remove(handle, &removal, NULL, &fixture_error));
    expect_fenced(ticket);

    ticket = job_save(handle, &state, 4);
    MUST_FAIL(save_as_it_is(-1, NULL), CKPTD_ERR_INVALID, "was not saved");
    expect_fenced(ticket);

    int64_t step = 0;
    job_save(handle, &state, 5);
    MUST(ckptd_restore(handle, state.items, state.count, NULL, &step, &fixture_error));
    cr_assert_eq(step, 5);

    ticket = job_save(handle, &state, 6);
    MUST(job_verify("run"));
    expect_fenced(ticket);

    job_save(handle, &state, 7);
    ckptd *older = handle;
    handle = job_open("run", NULL);
    job_close(older);

    job_save(handle, &state, 8);
    close_and_expect("2 3 4 5 6 7 8");
}

static void *open_reader(void *code)
{
    ckptd_reader *reader = NULL;
    *(ckptd_code *)code = ckptd_reader_open("run", NULL, &reader, NULL);
    ckptd_reader_close(reader);
    return NULL;
}

Test(deferred, a_reader_on_another_thread_may_fence_at_the_same_time)
{
    handle = job_open("run", NULL);
    job_commit(handle, &state, 0);
    for (int64_t step = 1; step <= 3; step++) {
        pthread_t thread;
        ckptd_code code = CKPTD_ERR_IO;
        job_save(handle, &state, step);
        cr_assert_eq(pthread_create(&thread, NULL, open_reader, &code), 0);
        fence();
        state_fill(&state, 99);
        cr_assert(pthread_join(thread, NULL) == 0 && code == CKPTD_OK);
    }
    close_and_expect("0 1 2 3");
}

Test(deferred, an_abandoned_save_fails_with_its_reason_and_loses_no_slot)
{
    handle = job_open("run", NULL);
    MUST(ckptd_abandon(handle, "there is none", &fixture_error));
    job_save(handle, &state, 1);
    fence();
    MUST(ckptd_abandon(handle, "too late", &fixture_error));
    job_wait(handle);
    for (int64_t step = 2; step <= 4; step++) {
        const ckptd_ticket ticket = job_save(handle, &state, step);
        MUST(ckptd_abandon(handle, "'wide' was changed", &fixture_error));
        state_fill(&state, 99);
        cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_FAILED);
        fence();
        MUST_FAIL(ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_INVALID,
                  ": 'wide' was changed");
    }
    EVENTUALLY(fixture_status_has("\"saves_failed\":3"));
    cr_assert(fixture_status_has("\"failing\":true"));
    job_save(handle, &state, 5);
    close_and_expect("1 5");
}

Test(deferred, a_save_in_memory_is_superseded_only_by_one_that_was_fenced)
{
    handle = job_open("run", NULL);
    for (int64_t step = 1; step <= 2; step++) {
        job_save_in_memory(handle, &state, step);
        fence();
    }
    job_save_in_memory(handle, &state, 3);
    MUST(ckptd_abandon(handle, NULL, &fixture_error));
    MUST_FAIL(ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_INVALID,
              "saving step 3: it was abandoned");
    cr_assert_eq(job_stats(handle).saves_superseded, 1);
    close_and_expect("2");
}

Test(deferred, a_skipped_save_defers_nothing_and_still_fences_the_one_before)
{
    ckptd_options options = job_options();
    options.on_busy = CKPTD_BUSY_SKIP;
    handle = job_open("run", &options);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 1);
    fence();
    const ckptd_ticket second = job_save(handle, &state, 2);
    ckptd_ticket third = 99;
    MUST(save_as_it_is(3, &third));
    cr_assert(third == 0 && ckptd_save_state(handle, second) == CKPTD_STAGED);
    MUST(ckptd_abandon(handle, "nothing awaits a fence", &fixture_error));
    state_fill(&state, 99);
    failpoint_clear(FAILPOINT_STALL);
    close_and_expect("1 2");
}

Test(deferred, a_save_in_windows_is_complete_when_the_call_returns)
{
    setenv("CKPTD_MEMORY", "12M", 1);
    state_add_large(&state);
    state.items[state.count - 1].flags = CKPTD_DEFERRED;
    handle = job_open("run", NULL);
    cr_assert_eq(ckptd_save_state(handle, job_save(handle, &state, 1)), CKPTD_DURABLE);
    cr_assert_eq(job_stats(handle).saves_windowed, 1);
    fence();
    close_and_expect("1");
}

Test(deferred, with_no_daemon_the_fence_warns_and_the_copy_is_held_for_the_next)
{
    setenv("CKPTD_AUTOSTART", "0", 1);
    const pid_t pid = fixture_start_daemon(NULL, NULL);
    handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    fixture_signal(pid, SIGKILL);
    EVENTUALLY(job_stats(handle).daemon_pid == 0);
    const ckptd_ticket ticket = job_save(handle, &state, 2);
    fence();
    MUST_HOLD(fixture_warnings, "this process holds the save");
    state_fill(&state, 99);
    fixture_warnings[0] = '\0';
    fence();
    cr_assert(ckptd_save_state(handle, ticket) == CKPTD_ACCEPTED && fixture_warnings[0] == '\0');
    fixture_start_daemon(NULL, NULL);
    close_and_expect("1 2");
}

Test(deferred, a_forked_child_can_neither_fence_nor_abandon)
{
    handle = job_open("run", NULL);
    const ckptd_ticket ticket = job_save(handle, &state, 1);
    const pid_t pid = fork();
    if (pid == 0) {
        _exit(ckptd_fence(handle, NULL) != CKPTD_ERR_CLOSED ||
              ckptd_abandon(handle, "child", NULL) != CKPTD_ERR_CLOSED ||
              ckptd_close(handle, NULL) != CKPTD_OK);
    }
    cr_assert_eq(fixture_signal(pid, 0), 0);
    cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_ACCEPTED);
    close_and_expect("1");
}

Test(deferred, a_kill_before_the_fence_leaves_the_save_before_even_if_it_was_in_memory)
{
    state_free(&state);
    state = state_small();
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "m1", "defer", "m2", "die"));
    handle = job_open("run", NULL);
    job_expect_latest(handle, &state, 1);
    close_and_expect("1");
}

Test(deferred, a_kill_with_the_only_slot_half_filled_misleads_no_restore)
{
    setenv("CKPTD_MEMORY", "40M", 1);
    state_free(&state);
    state = state_small();
    state_add_large(&state);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "large", "1", "wait", "defer", "2", "die"));
    EVENTUALLY(fixture_status_has("\"runs\":[]"));
    handle = job_open("run", NULL);
    EVENTUALLY(job_stats(handle).slots == 1);
    job_expect_latest(handle, &state, 1);
    cr_assert_lt(job_stats(handle).restored_from_memory_bytes, state_bytes(&state));
    close_and_expect("1");
}

Test(deferred, the_stall_includes_the_fence_and_is_reported_once_it_has_ended)
{
    handle = job_open("run", NULL);
    job_save(handle, &state, 1);
    const uint64_t in_save_ns = job_stats(handle).last_stall_ns;
    EVENTUALLY(fixture_status_has("\"last_accepted_step\":1"));
    cr_assert(fixture_status_has("\"last_stall_us\":null"));
    fence();
    const ckptd_stats stats = job_stats(handle);
    cr_assert(stats.last_stall_ns > in_save_ns && stats.total_stall_ns == stats.last_stall_ns);
    char words[64];
    snprintf(words, sizeof words, "\"last_stall_us\":%llu,",
             (unsigned long long)stats.last_stall_ns / 1000);
    EVENTUALLY(fixture_status_has(words));
    fence();
    cr_assert_eq(job_stats(handle).total_stall_ns, stats.total_stall_ns);
}
