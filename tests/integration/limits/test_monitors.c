/* What monitors may do, and what they cannot cost a trainer. */
#include <grp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/forkguard.h"
#include "common/util/machine.h"
#include "daemon/os/capacity.h"
#include "proto/address.h"
#include "tests/integration/limits/raw.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/job.h"

enum { GUEST = 61002, MONITORS = 61003, GUEST_SHARE = SERVER_MAX_CONNECTIONS / SERVER_SHARES };

#define WATCH "{\"op\":\"watch\"}\n"
#define DRAIN "{\"op\":\"drain\"}\n"

static test_state state;
static peer peers[GUEST_SHARE + 8];
static size_t peer_count;

static void begin(void)
{
    failpoints_begin();
    state = state_small();
}

static void end(void)
{
    while (peer_count > 0) {
        peer_close(&peers[--peer_count]);
    }
    state_free(&state);
    failpoints_end();
}

TestSuite(monitors, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static peer *add_peer(void)
{
    peer_connect(&peers[peer_count]);
    return &peers[peer_count++];
}

static void start_for_guests(void)
{
    if (geteuid() != 0 || chown(".", 0, MONITORS) != 0) {
        cr_skip_test("only root can act as other users");
    }
    cr_assert_eq(chmod(".", 0755), 0);
    fixture_start_daemon(NULL, "--monitor-group", "61003", NULL);
}

/* A child with those groups connects the socket, and exits. */
static peer *add_guest(gid_t primary, gid_t supplementary)
{
    address place;
    MUST(address_resolve(NULL, &place, &fixture_error));
    peer *guest = add_peer();
    forkguard_close(&guest->fd);
    guest->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const gid_t groups[] = {GUEST, supplementary};
    const pid_t child = fork();
    if (child == 0) {
        _exit(setgroups(COUNT_OF(groups), groups) != 0 || setgid(primary) != 0 ||
              setuid(GUEST) != 0 ||
              connect(guest->fd, (struct sockaddr *)&place.socket, sizeof place.socket) != 0);
    }
    cr_assert_eq(fixture_signal(child, 0), 0);
    return guest;
}

static double number_in(const peer *client, const char *key)
{
    return cJSON_GetNumberValue(json_find(client->message, key));
}

static void await_event(peer *watcher, const char *name)
{
    for (const char *heard = ""; strcmp(heard, name) != 0;) {
        MUST(peer_hear(watcher));
        heard = cJSON_GetStringValue(json_find(watcher->message, "event"));
    }
}

static bool has_input(const peer *client)
{
    struct pollfd watched = {client->fd, POLLIN, 0};
    return poll(&watched, 1, 0) > 0;
}

Test(monitors, the_group_may_read_and_nothing_else)
{
    static const char *const ops[] = {"drain", "open", "flush", "remove", "report", "close"};
    start_for_guests();
    MUST_FAIL(peer_hear(add_guest(GUEST, GUEST + 7)), CKPTD_ERR_DENIED, "monitoring group");
    peer *members[] = {add_guest(MONITORS, GUEST), add_guest(GUEST, MONITORS)};
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        MUST(peer_ask(members[i], RAW_STATUS, NULL, 0));
        MUST(peer_ask(members[i], "{\"op\":\"metrics\"}\n", NULL, 0));
        for (size_t j = 0; j < COUNT_OF(ops); j++) {
            char request[64];
            snprintf(request, sizeof request, "{\"op\":\"%s\",\"stop\":true}\n", ops[j]);
            MUST_FAIL(peer_ask(members[i], request, NULL, 0), CKPTD_ERR_DENIED, "only monitor");
        }
    }
    MUST(peer_ask(members[1], WATCH, NULL, 0));
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &state, 4);
    job_close(handle);
    await_event(members[1], "durable");
    cr_assert_eq(number_in(members[1], "step"), 4);
}

Test(monitors, the_daemon_keeps_no_descriptor_of_another_user)
{
    start_for_guests();
    int ends[2];
    cr_assert_eq(pipe(ends), 0);
    MUST(peer_ask(add_guest(MONITORS, GUEST), RAW_STATUS, &ends[1], 1));
    close(ends[1]);
    struct pollfd watched = {ends[0], POLLIN, 0};
    cr_assert(poll(&watched, 1, 30000) == 1 && (watched.revents & POLLHUP) != 0);
    close(ends[0]);
}

Test(monitors, other_users_displace_only_each_other)
{
    if (machine_raise_fd_limit() < SERVER_MAX_CONNECTIONS * (CHANNEL_MAX_FDS + 4)) {
        cr_skip_test("the hard limit on descriptors is too low for 1024 connections");
    }
    start_for_guests();
    peer *owners = add_peer();
    peer *first = add_guest(MONITORS, GUEST);
    for (size_t i = 0; i < GUEST_SHARE; i++) {
        MUST(peer_ask(add_guest(MONITORS, GUEST), WATCH, NULL, 0));
    }
    MUST_FAIL(peer_hear(first), CKPTD_ERR_LIMIT, "connections from other users");
    cr_assert_leq(raw_count_connections(owners), GUEST_SHARE + 1);
    MUST(peer_open_run(owners, "run"));
}

/* With the trap set, the daemon hangs in step 1. */
static ckptd *hang_in_a_save(void)
{
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 1);
    failpoint_await_stall();
    return handle;
}

Test(monitors, a_stopping_daemon_answers_them_to_the_last)
{
    ckptd *handle = hang_in_a_save();
    peer *asker = add_peer();
    peer *watcher = add_peer();
    MUST(peer_ask(asker, RAW_STATUS, NULL, 0));
    MUST(peer_ask(watcher, WATCH, NULL, 0));
    cr_assert_eq(kill((pid_t)number_in(asker, "pid"), SIGTERM), 0);
    await_event(watcher, "stopping");
    MUST(peer_ask(asker, RAW_STATUS, NULL, 0));
    cr_assert(cJSON_IsTrue(json_find(asker->message, "draining")));
    MUST_FAIL(peer_open_run(asker, "late"), CKPTD_ERR_DAEMON, "stopping");

    failpoint_clear(FAILPOINT_STALL);
    await_event(watcher, "durable");
    await_event(watcher, "ended");
    cr_assert_str_eq(cJSON_GetStringValue(json_find(watcher->message, "how")), "stopped");
    await_event(watcher, "stopped");
    cr_assert_eq(peer_hear(asker), CKPTD_ERR_CLOSED);
    job_close(handle);
}

Test(monitors, a_drain_awaits_the_saves_before_it_and_no_later_one)
{
    ckptd *handle = hang_in_a_save();
    peer *drainer = add_peer();
    peer_send(drainer, RAW_STATUS DRAIN, NULL, 0);
    MUST(peer_hear(drainer));
    MUST(peer_ask(add_peer(), RAW_STATUS, NULL, 0)); /* so the drain has begun */
    job_save_in_memory(handle, &state, 2);
    EVENTUALLY(fixture_status_has("\"memory_only_step\":2"));
    cr_assert_not(has_input(drainer));

    failpoint_clear(FAILPOINT_STALL);
    MUST(peer_hear(drainer));
    cr_assert(number_in(drainer, "saves_durable") == 1 && number_in(drainer, "saves_failed") == 0);
    job_expect_steps("run", "1");
    job_close(handle);
}

Test(monitors, a_drain_awaits_saves_that_were_sent_and_not_yet_read)
{
    const pid_t daemon = fixture_start_daemon(NULL, NULL);
    ckptd *handle = job_open("run", NULL);
    job_save_in_memory(handle, &state, 1);
    EVENTUALLY(fixture_status_has("\"memory_only_step\":1"));
    peer *drainer = add_peer();
    MUST(peer_ask(drainer, RAW_STATUS, NULL, 0));
    fixture_signal(daemon, SIGSTOP);
    job_save_in_memory(handle, &state, 2);
    job_save_in_memory(handle, &state, 3);
    peer_send(drainer, DRAIN, NULL, 0);
    cr_assert_eq(kill(daemon, SIGCONT), 0);
    MUST(peer_hear(drainer));
    job_expect_steps("run", "3");
    job_close(handle);
}

Test(monitors, another_users_burst_takes_turns_with_the_owner)
{
    start_for_guests();
    peer *guest = add_guest(MONITORS, GUEST);
    peer *trainer = add_peer();
    MUST(peer_ask(guest, RAW_STATUS, NULL, 0));
    MUST(peer_open_run(trainer, "run"));
    const pid_t daemon = fixture_daemon_pid();
    fixture_signal(daemon, SIGSTOP);
    peer_send(guest, RAW_STATUS RAW_STATUS RAW_STATUS, NULL, 0);
    cr_assert_eq(shutdown(guest->fd, SHUT_WR), 0);
    peer_send(trainer, "{\"op\":\"report\",\"stalls_us\":[77]}\n", NULL, 0);
    cr_assert_eq(kill(daemon, SIGCONT), 0);
    for (int i = 0; i < 3; i++) {
        MUST(peer_hear(guest));
    }
    const cJSON *run = cJSON_GetArrayItem(json_find(guest->message, "runs"), 0);
    cr_assert_eq(cJSON_GetNumberValue(json_find(run, "last_stall_us")), 77);
    cr_assert_eq(peer_hear(guest), CKPTD_ERR_CLOSED);
}

Test(monitors, the_stop_follows_a_drain_whose_asker_has_gone)
{
    ckptd *handle = hang_in_a_save();
    peer *watcher = add_peer();
    MUST(peer_ask(watcher, WATCH, NULL, 0));
    peer drainer;
    peer_connect(&drainer);
    peer_send(&drainer, RAW_STATUS "{\"op\":\"drain\",\"stop\":true}\n", NULL, 0);
    MUST(peer_hear(&drainer));
    peer_close(&drainer);
    EVENTUALLY(fixture_status_has("\"draining\":false,\"connections\":3"));
    failpoint_clear(FAILPOINT_STALL);
    await_event(watcher, "durable");
    await_event(watcher, "stopped");
    job_close(handle);
}

Test(monitors, a_slow_watcher_is_dropped_and_a_quick_one_misses_nothing)
{
    fixture_start_daemon(NULL, NULL);
    peer *slow = add_peer();
    peer *quick = add_peer();
    peer *trainer = add_peer();
    MUST(peer_ask(slow, WATCH, NULL, 0));
    MUST(peer_ask(quick, WATCH, NULL, 0));
    MUST(peer_open_run(trainer, "run"));
    await_event(quick, "opened");
    for (int step = 0; raw_count_connections(trainer) == 3; step++) {
        cr_assert_lt(step, 5000, "it is never dropped");
        char report[2048];
        snprintf(report, sizeof report,
                 "{\"op\":\"report\",\"stalls_us\":[],\"failures\":{\"count\":1,\"sequence\":0,"
                 "\"step\":%d,\"error\":{\"code\":\"cuda\",\"message\":\"%01500d\"}}}\n",
                 step, 0);
        MUST(peer_ask(trainer, report, NULL, 0));
        cr_assert_eq(peer_hear(quick), CKPTD_ERR_CUDA);
        cr_assert_eq(number_in(quick, "step"), step);
    }
    MUST(peer_ask(trainer, "{\"op\":\"metrics\"}\n", NULL, 0));
    MUST_HOLD(cJSON_GetStringValue(json_find(trainer->message, "text")),
              "} 1\n# HELP ckptd_stall_seconds ");
    MUST(peer_ask(quick, RAW_STATUS, NULL, 0));
}

Test(monitors, a_trainers_connection_neither_watches_nor_drains)
{
    fixture_start_daemon(NULL, NULL);
    peer *trainer = add_peer();
    MUST(peer_open_run(trainer, "run"));
    MUST_FAIL(peer_ask(trainer, WATCH, NULL, 0), CKPTD_ERR_PROTOCOL, "has opened a run");
    MUST_FAIL(peer_ask(trainer, DRAIN, NULL, 0), CKPTD_ERR_PROTOCOL, "has opened a run");
    MUST_FAIL(peer_ask(trainer, "{\"op\":\"report\",\"stalls_us\":[-1]}\n", NULL, 0),
              CKPTD_ERR_PROTOCOL, "stalls_us");
    cr_assert(fixture_status_has("\"last_stall_us\":null"));
}
