/* The server's life and its clients' roles: a core on this thread, with peers on socket pairs. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/core.h"
#include "tests/unit/daemon/support.h"

enum { IDLE_EXIT_MS = 600000, MAX_CONNECTIONS = 4 };

typedef struct peer {
    int fd;
    bool ended;
    char heard[8192];
} peer;

static const daemon_config config = {
    .memory_bytes = GIB, .hold_ms = 60000, .idle_exit_ms = IDLE_EXIT_MS, .workers = 1};
static uv_loop_t loop;
static core node;
static server_state reported_state;

static void on_state(void *context, server_state state)
{
    (void)context;
    cr_assert_eq(state, reported_state + 1);
    reported_state = state;
}

static void begin(void)
{
    example_run_begin();
    cr_assert_eq(uv_loop_init(&loop), 0);
    const core_options options = {.loop = &loop,
                                  .config = &config,
                                  .kind = DAEMON_KIND_FOREGROUND,
                                  .socket_path = "",
                                  .max_connections = MAX_CONNECTIONS,
                                  .on_state = on_state};
    MUST(core_open(&node, &options, &test_error));
}

static void end(void)
{
    core_drain(&node, "the test is over");
    uv_run(&loop, UV_RUN_DEFAULT);
    cr_assert_eq(reported_state, SERVER_STOPPED);
    cr_assert_eq(uv_loop_close(&loop), 0);
    core_close(&node);
    example_run_end();
}

TestSuite(core, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void connect_peer(peer *self)
{
    int pair[2];
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
    *self = (peer){.fd = pair[0]};
    core_accept(&node, pair[1], false);
}

static void receive(peer *self)
{
    const size_t length = strlen(self->heard);
    self->ended |= read(self->fd, self->heard + length, sizeof self->heard - length - 1) == 0;
}

static bool has_heard(peer *self, const char *words)
{
    receive(self);
    return strstr(self->heard, words) != NULL;
}

static bool has_ended(peer *self)
{
    receive(self);
    return self->ended;
}

/* Closes the descriptors. */
static void send_with(const peer *self, request_message asked, const int *fds, size_t fd_count)
{
    buffer line = {0};
    request_encode(&asked, &line);
    cr_assert_eq(channel_send(self->fd, line.data, line.size, fds, fd_count), (ssize_t)line.size);
    buffer_free(&line);
    for (size_t i = 0; i < fd_count; i++) {
        close(fds[i]);
    }
}

static void ask(const peer *self, request_op op)
{
    send_with(self, (request_message){.op = op}, NULL, 0);
    run_ready(&loop);
}

static void open_run(const peer *self)
{
    int fds[2];
    const request_message asked = example_open(fds);
    send_with(self, asked, fds, 2);
    run_ready(&loop);
}

/* The loop does not turn. */
static void send_save(const peer *self, uint64_t sequence, bool memory_only)
{
    request_message asked = example_save(sequence);
    asked.save.memory_only = memory_only;
    const int fd = example_slot();
    send_with(self, asked, &fd, 1);
}

static client_role oldest_role(void)
{
    return TAILQ_FIRST(&node.clients.all)->role;
}

Test(core, a_drain_writes_what_was_sent_and_then_stops)
{
    peer trainer;
    peer watcher;
    connect_peer(&trainer);
    connect_peer(&watcher);
    open_run(&trainer);
    ask(&watcher, REQUEST_WATCH);
    send_save(&trainer, 1, true);

    core_drain(&node, "test");
    core_drain(&node, "again");
    cr_assert_eq(node.state, SERVER_DRAINING);
    cr_assert_lt(channel_send(trainer.fd, "\n", 1, NULL, 0), 0);
    RUN_UNTIL(&loop, node.state == SERVER_STOPPED);

    cr_assert(has_heard(&trainer, "\"event\":\"durable\""));
    cr_assert(has_heard(&watcher, "\"event\":\"stopping\""));
    cr_assert(has_heard(&watcher, "\"how\":\"stopped\""));
    cr_assert(has_heard(&watcher, "\"event\":\"stopped\""));
    cr_assert_eq(example_run_count(), 1);
}

Test(core, it_stops_when_idle_but_not_while_a_run_is_open)
{
    peer trainer;
    connect_peer(&trainer);
    open_run(&trainer);
    core_tick(&node, clock_ms() + IDLE_EXIT_MS);
    cr_assert_eq(node.state, SERVER_SERVING);
    close(trainer.fd);
    RUN_UNTIL(&loop, node.sessions.count == 0);
    core_tick(&node, clock_ms());
    cr_assert_eq(node.state, SERVER_SERVING);
    core_tick(&node, clock_ms() + IDLE_EXIT_MS);
    cr_assert_eq(node.state, SERVER_DRAINING);
}

Test(core, a_client_that_reads_nothing_holds_the_stop_up_only_for_the_grace)
{
    peer silent;
    connect_peer(&silent);
    buffer line = {0};
    while (line.size < 4 * MIB) {
        buffer_printf(&line, "%1000s", "");
    }
    connection_send(&TAILQ_FIRST(&node.clients.all)->conn, &line);
    buffer_free(&line);
    core_drain(&node, "test");
    core_tick(&node, node.draining_since_ms + CORE_DRAIN_GRACE_MS - 1);
    run_ready(&loop);
    cr_assert_eq(node.state, SERVER_DRAINING);
    core_tick(&node, node.draining_since_ms + CORE_DRAIN_GRACE_MS);
    run_ready(&loop);
    cr_assert_eq(node.state, SERVER_STOPPED);
}

Test(core, a_drain_request_counts_a_save_that_was_not_read_yet)
{
    peer monitor;
    peer trainer;
    connect_peer(&monitor);
    connect_peer(&trainer);
    open_run(&trainer);
    example_run_fence();
    send_with(&monitor, (request_message){REQUEST_DRAIN, .drain.stop = true}, NULL, 0);
    send_save(&trainer, 1, true);
    RUN_UNTIL(&loop, node.state == SERVER_STOPPED);
    cr_assert(has_heard(&monitor, "\"step\":10,\"error\":{\"code\":\"fenced\""));
    cr_assert(has_heard(&monitor, "\"saves_durable\":0,\"saves_failed\":1,\"stopping\":true"));
}

Test(core, a_monitor_may_become_a_trainer_which_cannot_watch)
{
    peer own;
    connect_peer(&own);
    cr_assert_eq(oldest_role(), CLIENT_NEW);
    ask(&own, REQUEST_FLUSH);
    cr_assert(has_heard(&own, "must come before"));
    ask(&own, REQUEST_STATUS);
    cr_assert_eq(oldest_role(), CLIENT_MONITOR);
    open_run(&own);
    cr_assert_eq(oldest_role(), CLIENT_TRAINER);
    ask(&own, REQUEST_WATCH);
    cr_assert(has_heard(&own, "use another for that"));
}

Test(core, a_watcher_cannot_open_a_run)
{
    peer own;
    connect_peer(&own);
    ask(&own, REQUEST_WATCH);
    ask(&own, REQUEST_WATCH);
    cr_assert_eq(node.watchers.watcher_count, 1);
    open_run(&own);
    cr_assert(has_heard(&own, "a watcher cannot open a run"));
    cr_assert_eq(oldest_role(), CLIENT_WATCHER);
}

Test(core, a_trainers_new_connection_takes_its_session_over)
{
    peer older;
    peer newer;
    connect_peer(&older);
    open_run(&older);
    connect_peer(&newer);
    open_run(&newer);
    RUN_UNTIL(&loop, has_ended(&older));
    cr_assert_eq(node.sessions.count, 1);
    send_save(&newer, 1, false);
    RUN_UNTIL(&loop, has_heard(&newer, "\"event\":\"durable\""));
}

Test(core, at_the_limit_the_oldest_client_without_a_run_gives_way)
{
    peer peers[MAX_CONNECTIONS + 1];
    connect_peer(&peers[0]);
    open_run(&peers[0]);
    for (size_t i = 1; i < COUNT_OF(peers); i++) {
        connect_peer(&peers[i]);
    }
    cr_assert(has_heard(&peers[1], "its limit of 4 connections"));
    cr_assert_eq(node.clients.count, MAX_CONNECTIONS);
    cr_assert_eq(oldest_role(), CLIENT_TRAINER);
}
