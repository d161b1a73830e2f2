/* The slot of a trainer that died serves the next one, and is never believed. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/tamper.h"

TestSuite(memory_tier, .init = suite_begin_with_failpoints, .fini = suite_end,
          .timeout = TEST_LIMIT_S);

#define NONE_HELD "\"held\":[]"

static void await_trainers_end(void)
{
    EVENTUALLY(fixture_status_has("\"runs\":[]"));
}

static unsigned count_slots(void)
{
    unsigned count = 0;
    for (int fd = 0; fd < 256; fd++) {
        count += fcntl(fd, F_GET_SEALS) > F_SEAL_SEAL;
    }
    return count;
}

/* The daemon's greeting brings the slot, and on a busy machine ckptd_open need not wait for it. */
static ckptd *open_greeted(void)
{
    ckptd *handle = job_open("run", NULL);
    EVENTUALLY(job_stats(handle).daemon_pid != 0);
    return handle;
}

Test(memory_tier, a_restarted_trainer_restores_from_the_slot_and_takes_it_over)
{
    state_add_large(&state);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "large", "1", "2", "die"));
    await_trainers_end();
    cr_assert(fixture_status_has("/run\",\"step\":2,"));

    ckptd *handle = open_greeted();
    cr_assert(fixture_status_has(NONE_HELD));
    cr_assert_eq(count_slots(), 1);
    const uint64_t slot_bytes = job_stats(handle).slot_bytes;
    job_expect_latest(handle, &state, 2);
    cr_assert_eq(job_stats(handle).restored_from_memory_bytes, state_bytes(&state));

    MUST(ckptd_prepare(handle, state.items, state.count, 0, &fixture_error));
    cr_assert(count_slots() == 2 && job_stats(handle).slot_bytes == slot_bytes);
    job_expect_latest(handle, &state, 2);
    cr_assert_gt(job_stats(handle).restored_from_memory_bytes, 0, "the slot was replaced");
    job_save(handle, &state, 3);
    job_save(handle, &state, 4);
    job_close(handle);
    job_expect_run("run", &state, "1 2 3 4");
}

Test(memory_tier, a_trainer_that_dies_before_it_saves_leaves_the_slot_to_the_next)
{
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "die"));
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "die"));
    ckptd *handle = open_greeted();
    job_expect_latest(handle, &state, 1);
    cr_assert_eq(job_stats(handle).restored_from_memory_bytes, state_bytes(&state));
    job_close(handle);
}

Test(memory_tier, a_scribbled_chunk_comes_from_the_disk)
{
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "wait", "scribble", "die"));
    ckptd *handle = open_greeted();
    job_expect_latest(handle, &state, 1);
    cr_assert_eq(job_stats(handle).restored_from_memory_bytes, state.items[1].size_bytes);
    job_close(handle);
}

Test(memory_tier, a_slot_of_the_same_step_with_other_bytes_is_not_believed)
{
    ckptd *handle = job_open("other", NULL);
    state_fill(&state, 77);
    MUST(ckptd_save(handle, 1, state.items, state.count, NULL, NULL, &fixture_error));
    job_close(handle);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "wait", "die"));
    tamper_remove("run/000001-step-1");
    cr_assert_eq(rename("other/000001-step-1", "run/000001-step-1"), 0);

    handle = open_greeted();
    cr_assert_eq(count_slots(), 1);
    state_fill(&state, -1);
    MUST(ckptd_restore(handle, state.items, state.count, NULL, NULL, &fixture_error));
    cr_assert(state_holds(&state, 77));
    cr_assert_eq(job_stats(handle).restored_from_memory_bytes, 0);
    job_close(handle);
}

Test(memory_tier, a_deleted_checkpoint_is_not_brought_back)
{
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "2", "wait", "die"));
    tamper_remove("run/000002-step-2");
    ckptd *handle = open_greeted();
    job_expect_latest(handle, &state, 1);
    cr_assert_eq(job_stats(handle).restored_from_memory_bytes, 0);
    job_close(handle);
}

Test(memory_tier, a_deleted_run_is_a_fresh_start)
{
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "5", "die"));
    await_trainers_end();
    cr_assert_not(fixture_status_has(NONE_HELD));
    tamper_remove("run");
    ckptd *handle = open_greeted();
    MUST_FAIL(ckptd_restore(handle, state.items, state.count, NULL, NULL, &fixture_error),
              CKPTD_ERR_EMPTY, "nothing was saved");
    job_save(handle, &state, 1);
    job_close(handle);
    job_expect_run("run", &state, "1");
}

Test(memory_tier, a_pack_that_is_cut_or_gone_is_damage_whatever_a_slot_holds)
{
    ckptd *handle = job_open("run", NULL);
    job_save(handle, &state, 1);
    job_commit(handle, &state, 2);
    cr_assert_eq(truncate("run/000002-step-2/rank-00000-00000.pack", 100), 0);
    job_expect_latest(handle, &state, 1);
    tamper_remove("run/000002-step-2/rank-00000-00000.pack");
    job_expect_latest(handle, &state, 1);
    job_close(handle);
}

Test(memory_tier, nothing_is_kept_after_a_clean_close)
{
    child_expect(COMMAND(TRAINER_PATH, "run", "1", "close"), 0, "");
    await_trainers_end();
    cr_assert(fixture_status_has("\"granted_bytes\":0,\"held_bytes\":0"));
    ckptd *handle = open_greeted();
    job_expect_latest(handle, &state, 1);
    cr_assert_eq(job_stats(handle).restored_from_memory_bytes, 0);
    job_close(handle);
}

Test(memory_tier, the_slot_is_freed_after_the_hold_and_then_an_idle_daemon_exits)
{
    setenv("CKPTD_HOLD", "800ms", 1);
    setenv("CKPTD_IDLE_EXIT", "400ms", 1);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "die"));
    EVENTUALLY(access("sock", F_OK) != 0);
    int status = -1;
    cr_assert(wait(&status) > 0 && status == 0);
    buffer log = tamper_read("sock.log");
    const char *freed = strstr(log.data, "kept for a restart");
    cr_assert(freed != NULL && strstr(freed, "idle: stopping") != NULL, "%s", log.data);
    buffer_free(&log);
    job_expect_run("run", &state, "1");
}

Test(memory_tier, a_live_daemon_lets_go_after_the_hold)
{
    fixture_start_daemon(NULL, "--hold", "1ms", NULL);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "die"));
    EVENTUALLY(tamper_holds("sock.log", "kept for a restart"));
    cr_assert(fixture_status_has(NONE_HELD));
}

Test(memory_tier, a_hold_of_zero_keeps_nothing)
{
    fixture_start_daemon(NULL, "--hold", "0", NULL);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "die"));
    await_trainers_end();
    cr_assert_not(tamper_holds("sock.log", "keeping step"));
}

Test(memory_tier, another_job_evicts_the_slot_only_if_it_needs_the_memory)
{
    fixture_start_daemon(NULL, "--memory", "60M", NULL);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "large", "1", "die"));
    await_trainers_end();
    ckptd *other = job_open("other", NULL);
    job_commit(other, &state, 1);
    cr_assert_not(fixture_status_has(NONE_HELD));

    state_add_large(&state);
    MUST(ckptd_prepare(other, state.items, state.count, 0, &fixture_error));
    cr_assert_eq(job_stats(other).slots, 2);
    cr_assert(fixture_status_has(NONE_HELD));
    job_close(other);
    ckptd *handle = open_greeted();
    job_expect_latest(handle, &state, 1);
    cr_assert_eq(job_stats(handle).restored_from_memory_bytes, 0);
    job_close(handle);
}

static void leave_slot(const char *run, const char *size)
{
    child_expect_killed(COMMAND(TRAINER_PATH, run, size, "1", "die"));
    await_trainers_end();
}

static ckptd_stats ask_for(uint64_t size_bytes)
{
    ckptd *other = job_open("other", NULL);
    MUST(ckptd_prepare(other, NULL, 0, size_bytes, &fixture_error));
    const ckptd_stats stats = job_stats(other);
    job_close(other);
    await_trainers_end();
    return stats;
}

Test(memory_tier, a_request_that_gains_nothing_by_it_evicts_no_slot)
{
    fixture_start_daemon(NULL, "--memory", "80M", NULL);
    leave_slot("run", "large");
    cr_assert_eq(ask_for(GIB).windowed, 1);
    cr_assert_not(fixture_status_has(NONE_HELD), "it could never fit");
    cr_assert_eq(ask_for(42 * MIB).slots, 1);
    cr_assert_not(fixture_status_has(NONE_HELD), "a second slot could never fit");
    cr_assert_eq(ask_for(70 * MIB).windowed, 0);
    cr_assert(fixture_status_has(NONE_HELD));
}

Test(memory_tier, an_older_slot_stays_if_evicting_a_larger_one_is_enough)
{
    fixture_start_daemon(NULL, "--memory", "80M", NULL);
    leave_slot("small", "close");
    leave_slot("run", "large");
    cr_assert_eq(ask_for(70 * MIB).windowed, 0);
    cr_assert(fixture_status_has("/small\",\"step\":1,"));
    cr_assert_not(fixture_status_has("/run\",\"step\":1,"));
}
