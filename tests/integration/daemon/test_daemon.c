/* Starting the daemon: by the library, and by hand with flags and variables. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/format/names.h"
#include "common/fs/lockfile.h"
#include "common/util/forkguard.h"
#include "proto/message.h"
#include "tests/support/c/child.h"
#include "tests/support/c/job.h"
#include "tests/support/c/peer.h"
#include "tests/support/c/tamper.h"

TestSuite(daemon, .init = fixture_begin, .fini = fixture_end, .timeout = TEST_LIMIT_S);

Test(daemon, a_self_started_one_is_detached_and_holds_nothing_of_its_caller)
{
    int ends[2];
    cr_assert_eq(pipe(ends), 0);
    ckptd *handle = job_open("run", NULL);
    MUST(ckptd_prepare(handle, NULL, 0, 0, &fixture_error));
    const pid_t pid = fixture_daemon_pid();
    cr_assert_gt(pid, 0);
    cr_assert_eq(job_stats(handle).daemon_pid, pid);
    job_close(handle);
    cr_assert(getsid(pid) != getsid(0) && getpgid(pid) != getpgid(0));

    close(ends[1]);
    struct pollfd ended = {ends[0], POLLIN, 0};
    cr_assert_eq(poll(&ended, 1, 0), 1, "the daemon holds the caller's pipe");
    close(ends[0]);
    char link[64];
    char target[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/%d/cwd", pid);
    cr_assert_gt(readlink(link, target, sizeof target - 1), 0);
    cr_assert_str_eq(target, "/");
    cr_assert_eq(fixture_daemon_pid(), pid);
}

Test(daemon, racing_trainers_share_one)
{
    static const char *const runs[] = {"a", "b", "c", "d", "e", "f"};
    pid_t trainers[COUNT_OF(runs)];
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        trainers[i] = child_start("race.log", COMMAND(TRAINER_PATH, runs[i], "1", "close"));
    }
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        cr_assert_eq(fixture_signal(trainers[i], 0), 0);
        job_expect_steps(runs[i], "1");
    }
    cr_assert_eq(fixture_signal(fixture_daemon_pid(), SIGTERM), 0);
    /* Any other daemon would have become this process's child. */
    cr_assert_eq(waitpid(-1, NULL, WNOHANG), -1, "a second daemon was started");
}

Test(daemon, a_killed_one_is_replaced_and_its_save_sent_again)
{
    test_state state = state_small();
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    const pid_t first = fixture_daemon_pid();
    fixture_signal(first, SIGSTOP);
    job_save(handle, &state, 2);
    fixture_signal(first, SIGKILL);
    job_expect_latest(handle, &state, 2);
    MUST_HOLD(fixture_warnings, "sending it again");
    job_close(handle);
    job_expect_steps("run", "1 2");
    state_free(&state);
}

Test(daemon, with_none_to_be_had_saving_fails_until_one_comes)
{
    ckptd_options options = job_options();
    options.daemon_path = "./no-such-program";
    ckptd *handle = job_open("run", &options);
    MUST_FAIL(ckptd_prepare(handle, NULL, 0, 0, &fixture_error), CKPTD_ERR_DAEMON,
              "no-such-program");
    MUST_FAIL(ckptd_save(handle, 1, NULL, 0, NULL, NULL, &fixture_error), CKPTD_ERR_DAEMON,
              "step 1 was not saved");
    MUST_HOLD(fixture_warnings, "saving will fail");
    fixture_start_daemon(NULL, NULL);
    MUST(ckptd_save(handle, 2, NULL, 0, NULL, NULL, &fixture_error));
    job_close(handle);
    job_expect_steps("run", "2");
}

Test(daemon, why_it_would_not_start_reaches_the_trainer)
{
    setenv("CKPTD_MEMORY", "plenty", 1);
    child_expect(COMMAND(TRAINER_PATH, "run", "1", "close"), 1, "CKPTD_MEMORY is 'plenty'");
}

Test(daemon, wrong_flags_and_variables)
{
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--fast"), 2, "unknown argument '--fast'");
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--memory"), 2, "--memory needs a size");
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--memory=8X"), 2, "--memory is '8X'");
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--memory", "12"), 2, "at least 1M");
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--idle-exit", "-1"), 2, "--idle-exit is '-1'");
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--socket="), 2, "not a path");
    setenv("CKPTD_IDLE_EXIT", "soon", 1);
    child_expect(COMMAND(CKPTD_DAEMON_PATH), 2, "CKPTD_IDLE_EXIT is 'soon'");
}

Test(daemon, help_and_version)
{
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--help"), 0, "--memory SIZE, or $CKPTD_MEMORY");
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--version"), 0, "ckptd " CKPTD_VERSION);
}

static void expect_status(const char *words)
{
    char *reply = NULL;
    MUST(ckptd_query(NULL, "{\"op\":\"status\"}", 0, &reply, &fixture_error));
    MUST_HOLD(reply, words);
    free(reply);
}

Test(daemon, a_flag_outranks_its_variable)
{
    setenv("CKPTD_MEMORY", "3M", 1);
    const pid_t pid = fixture_start_daemon(NULL, NULL);
    expect_status("\"budget_bytes\":3145728");
    cr_assert_eq(fixture_signal(pid, SIGINT), 0);
    fixture_start_daemon(NULL, "--memory=1.5G", NULL);
    expect_status("\"budget_bytes\":1610612736");
}

Test(daemon, an_idle_one_exits_and_removes_its_socket)
{
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--socket", "other", "--idle-exit", "50ms"), 0,
                 "/other");
    cr_assert_neq(access("other", F_OK), 0);
}

Test(daemon, it_takes_neither_a_live_socket_nor_a_file)
{
    const pid_t pid = fixture_start_daemon(NULL, NULL);
    child_expect(COMMAND(CKPTD_DAEMON_PATH), 1, "another daemon is running");
    cr_assert_eq(fixture_daemon_pid(), pid);
    tamper_write("notes", "mine", 4);
    child_expect(COMMAND(CKPTD_DAEMON_PATH, "--socket", "notes"), 1, "is not a socket");
    buffer notes = tamper_read("notes");
    cr_assert_str_eq(notes.data, "mine");
    buffer_free(&notes);
}

Test(daemon, sigterm_finishes_the_save_that_was_handed_over)
{
    const pid_t pid = fixture_start_daemon(NULL, NULL);
    test_state state = state_small();
    const peer_slot slot = peer_make_slot(&state, true);
    peer client;
    peer_connect(&client);
    MUST(peer_open_run(&client, "run"));
    fixture_signal(pid, SIGSTOP);
    peer_send_save(&client, 1, &slot);
    cr_assert(kill(pid, SIGTERM) == 0 && kill(pid, SIGCONT) == 0);
    MUST(peer_await_save(&client));
    peer_close(&client);
    close(slot.fd);
    state_free(&state);
    cr_assert_eq(fixture_signal(pid, 0), 0);
    MUST(job_verify("run"));
}

static void open_first_of_two_ranks(peer *client, const peer *owner)
{
    char text[160];
    snprintf(text, sizeof text,
             "{\"op\":\"open\",\"protocol\":%d,\"path\":\"run\",\"epoch\":1,\"ranks\":2,"
             "\"writer\":\"%s\"}\n",
             PROTOCOL_VERSION, owner->meta.writer.text);
    MUST(peer_ask(client, text, (int[]){owner->run.fd, owner->era.live_fd}, 2));
}

static bool is_epoch_live(const peer *owner)
{
    lock_state state = LOCK_ABSENT;
    lock_owner holder;
    MUST(lockfile_probe(&owner->run, name_in(name_epoch_path(1, false).text, NAME_EPOCH_LOCK).text,
                        &state, &holder, &fixture_error));
    return state == LOCK_HELD;
}

Test(daemon, a_rank_that_reconnects_is_no_longer_taken_for_dead)
{
    const pid_t pid = fixture_start_daemon(NULL, NULL);
    const ckptd_hooks hooks = fixture_hooks();
    peer first;
    peer_connect(&first);
    MUST(folder_create("run", &first.run, &fixture_error));
    MUST(epoch_begin(&first.run, 2, 1000, &hooks, &first.era, &fixture_error));
    first.meta = (save_meta){
        .epoch = 1, .sequence = 1, .writer = first.era.writer, .lineage = 1, .ranks = 2};
    open_first_of_two_ranks(&first, &first);
    test_state state = state_small();
    const peer_slot slot = peer_make_slot(&state, true);
    peer_send_save(&first, 1, &slot);
    MUST(peer_hear(&first));

    forkguard_close(&first.fd);
    EVENTUALLY(!is_epoch_live(&first));
    peer second;
    peer_connect(&second);
    open_first_of_two_ranks(&second, &first);
    EVENTUALLY(is_epoch_live(&first));

    fixture_signal(pid, SIGKILL); /* it would wait for the other rank */
    peer_close(&second);
    peer_close(&first);
    close(slot.fd);
    state_free(&state);
}

Test(daemon, writes_are_buffered_where_direct_ones_are_refused)
{
    const int probe = open("probe", O_WRONLY | O_CREAT | O_DIRECT | O_CLOEXEC, 0600);
    if (probe < 0) {
        cr_skip_test("the temporary folder's filesystem has no direct mode to fall back from");
    }
    close(probe);
    fixture_start_daemon(NO_DIRECT_DAEMON_PATH, NULL);
    test_state state = state_small();
    state_add(&state, "large", CKPTD_FLOAT32, 4 * MIB);
    ckptd *handle = job_open("run", NULL);
    job_save(handle, &state, 1);
    job_expect_latest(handle, &state, 1);
    job_close(handle);
    MUST(job_verify("run"));
    buffer log = tamper_read("sock.log");
    MUST_HOLD(log.data, "refused a direct write");
    buffer_free(&log);
    state_free(&state);
}
