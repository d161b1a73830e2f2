/* A client that stalls, floods or leaks harms only itself: others are served meanwhile, and the
 * daemon has its descriptors and memory back afterwards. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/address.h"
#include "proto/message.h"
#include "tests/integration/limits/raw.h"
#include "tests/integration/limits/watch.h"

static peer rude;

static void begin(void)
{
    watch_begin();
    peer_connect(&rude);
}

static void end(void)
{
    peer_close(&rude);
    watch_end();
}

TestSuite(neighbours, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void expect_no_harm(void)
{
    watch_expect_served();
    peer_close(&rude);
    watch_expect_recovery();
    watch_expect_peak(64 * MIB);
}

Test(neighbours, half_a_line)
{
    peer_send(&rude, "{\"op\":\"sta", NULL, 0);
    watch_expect_served();
    MUST(peer_ask(&rude, "tus\"}\n", NULL, 0));
    peer_send(&rude, watch_repeat('{', MESSAGE_MAX_REQUEST_BYTES), NULL, 0);
    expect_no_harm();
}

/* Sends requests until the daemon takes no more, and returns how many. */
static size_t ask_without_reading(void)
{
    size_t count = 0;
    struct pollfd room = {rude.fd, POLLOUT, 0};
    for (; poll(&room, 1, 300) == 1; count++) {
        cr_assert_lt(count, 100000, "the daemon goes on reading");
        peer_send(&rude, RAW_STATUS, NULL, 0);
    }
    return count;
}

Test(neighbours, one_that_reads_late_gets_every_reply)
{
    const size_t count = ask_without_reading();
    watch_expect_served();
    for (size_t i = 0; i < count; i++) {
        MUST(peer_hear(&rude));
    }
    expect_no_harm();
}

Test(neighbours, one_that_never_reads_still_has_its_save_written)
{
    MUST(peer_open_run(&rude, "run"));
    const peer_slot slot = peer_make_slot(&watch_small, true);
    peer_send_save(&rude, 7, &slot);
    close(slot.fd);
    ask_without_reading();
    expect_no_harm();
    job_expect_steps("run", "7");
}

Test(neighbours, stopping_between_windows)
{
    MUST(peer_open_run(&rude, "run"));
    raw_stall_in_windows(&rude);
    expect_no_harm();
    job_expect_steps("run", "");
    cr_assert_neq(access("run/.pending/1/1", F_OK), 0, "the unfinished save is still there");
}

static int connect_blocking(const address *place)
{
    const int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(fd, (const struct sockaddr *)&place->socket, sizeof place->socket) != 0) {
        _exit(1);
    }
    return fd;
}

static void flood_requests(const address *place)
{
    static int fd = -1;
    static char replies[64 * KIB];
    fd = fd >= 0 ? fd : connect_blocking(place);
    const bool full = channel_send(fd, RAW_STATUS, strlen(RAW_STATUS), NULL, 0) == 0;
    if (recv(fd, replies, sizeof replies, full ? 0 : MSG_DONTWAIT) == 0) {
        _exit(1);
    }
}

/* It keeps the newest 512, which is more than its share. */
static void flood_connections(const address *place)
{
    static int fds[512];
    static size_t next;
    int *fd = &fds[next++ % COUNT_OF(fds)];
    if (*fd != 0) {
        close(*fd);
    }
    *fd = connect_blocking(place);
}

/* Returns once a child has made `head_start` calls. It goes on until it is killed. */
static pid_t start_flood(void (*flood)(const address *), int head_start)
{
    address place;
    MUST(address_resolve(fixture_socket(), &place, &fixture_error));
    int started[2];
    cr_assert_eq(pipe2(started, O_CLOEXEC), 0);
    const pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (int64_t calls = 0; calls != head_start || write(started[1], "", 1) == 1; calls++) {
            flood(&place);
        }
        _exit(1);
    }
    close(started[1]);
    char byte = 0;
    cr_assert_eq(read(started[0], &byte, 1), 1, "the flood has ended");
    close(started[0]);
    return child;
}

static void expect_flood_harmless(pid_t child)
{
    watch_expect_served();
    MUST(peer_ask(&rude, RAW_STATUS, NULL, 0));
    cr_assert_eq(fixture_signal(child, SIGKILL), SIGKILL, "the flood had ended");
    expect_no_harm();
}

Test(neighbours, a_flood_of_requests)
{
    expect_flood_harmless(start_flood(flood_requests, 10000));
}

Test(neighbours, a_flood_of_connections)
{
    expect_flood_harmless(start_flood(flood_connections, 10000));
}

Test(neighbours, a_full_backlog_is_waited_out)
{
    address place;
    MUST(address_resolve(fixture_socket(), &place, &fixture_error));
    fixture_signal(watch_daemon, SIGSTOP);
    for (int result = 0; result == 0;) {
        const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
        result = connect(fd, (const struct sockaddr *)&place.socket, sizeof place.socket);
        close(fd);
    }
    const pid_t waker = fork();
    if (waker == 0) {
        poll(NULL, 0, 200);
        _exit(kill(watch_daemon, SIGCONT) != 0);
    }
    cr_assert_eq(fixture_daemon_pid(), watch_daemon);
    cr_assert_eq(fixture_signal(waker, 0), 0);
    expect_no_harm();
}

Test(neighbours, descriptors_that_no_message_claims)
{
    const int fd = open(".", O_RDONLY | O_CLOEXEC);
    for (int i = 0; i < CHANNEL_MAX_FDS; i++) {
        MUST(peer_ask(&rude, RAW_STATUS, &fd, 1));
    }
    MUST_FAIL(peer_ask(&rude, RAW_STATUS, &fd, 1), CKPTD_ERR_LIMIT, "over 8 came");
    close(fd);
    watch_expect_recovery();
    expect_no_harm();
}

Test(neighbours, descriptors_with_refused_messages)
{
    const peer_slot slot = peer_make_slot(&watch_small, true);
    for (int i = 0; i < 500; i++) {
        MUST_FAIL(raw_save(&rude, &slot, ""), CKPTD_ERR_PROTOCOL, "\"open\" must come before");
    }
    MUST(raw_open(&rude));
    for (int i = 0; i < 500; i++) {
        MUST_FAIL(raw_open(&rude), CKPTD_ERR_PROTOCOL, "has opened a run already");
        MUST_FAIL(raw_save(&rude, &slot, ""), CKPTD_ERR_PROTOCOL, "\"writer\" must be");
    }
    close(slot.fd);
    expect_no_harm();
}

Test(neighbours, the_slot_of_a_garbled_save_does_not_go_to_the_next)
{
    MUST(peer_open_run(&rude, "run"));
    const peer_slot slot = peer_make_slot(&watch_small, true);
    MUST_FAIL(peer_ask(&rude, "{\"op\":\"save\",\n", &slot.fd, 1), CKPTD_ERR_PROTOCOL, "malformed");
    MUST_FAIL(raw_save(&rude, &slot, ""), CKPTD_ERR_CLOSED, "hung up");
    close(slot.fd);
    expect_no_harm();
    job_expect_steps("run", "");
}

Test(neighbours, its_own_socket_cannot_keep_a_run_open)
{
    MUST(raw_open(&rude));
    peer_send(&rude, "{", &rude.fd, 1);
    expect_no_harm();
}
