/* A connection over a socket pair, whose owner answers each line with `answer`. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/ipc/connection.h"
#include "tests/unit/daemon/support.h"

static uv_loop_t loop;
static connection own;
static int peer_fd;

static connection_hold held;
static buffer answer;
static buffer calls; /* each line, and a word in brackets for each other callback */

static connection_hold hold(const connection *self)
{
    (void)self;
    return held;
}

static void on_line(connection *self, const char *line, size_t length)
{
    buffer_append(&calls, line, length);
    if (line[0] == 'q') {
        connection_close(self);
    }
    connection_send(self, &answer);
}

static void on_input_end(connection *self)
{
    (void)self;
    buffer_append_text(&calls, "[end]");
}

static void on_bad_input(connection *self, const ckptd_error *error)
{
    (void)self;
    buffer_printf(&calls, "[%s]", ckptd_code_name(error->code));
}

static void on_close(connection *self)
{
    (void)self;
    buffer_append_text(&calls, "[close]");
}

static void on_release(connection *self)
{
    (void)self;
    buffer_append_text(&calls, "[release]");
}

static void open_pair(bool trusted)
{
    static const connection_callbacks callbacks = {hold,         on_line,  on_input_end,
                                                   on_bad_input, on_close, on_release};
    int pair[2];
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
    peer_fd = pair[0];
    cr_assert_eq(uv_loop_init(&loop), 0);
    cr_assert(connection_open(&own, &loop, pair[1], trusted, &callbacks));
    buffer_append_text(&answer, "ok\n");
    buffer_append_text(&calls, "");
}

static void end(void)
{
    connection_close(&own);
    run_ready(&loop);
    cr_assert_eq(uv_loop_close(&loop), 0);
    buffer_free(&answer);
    buffer_free(&calls);
}

TestSuite(connection, .fini = end, .timeout = TEST_LIMIT_S);

static void send_text(const char *text)
{
    cr_assert_eq(channel_send(peer_fd, text, strlen(text), NULL, 0), (ssize_t)strlen(text));
}

static void expect(connection_state state, const char *all_calls)
{
    run_ready(&loop);
    cr_assert_str_eq(calls.data, all_calls);
    cr_assert_eq(own.state, state);
}

static void lengthen_answer(void)
{
    while (answer.size < 4 * MIB) {
        buffer_printf(&answer, "%1000s", "");
    }
}

Test(connection, answers_each_line_and_closes_after_the_last)
{
    open_pair(true);
    send_text("a\nb");
    expect(CONNECTION_OPEN, "a");
    shutdown(peer_fd, SHUT_WR);
    expect(CONNECTION_CLOSED, "ab[end][close][release]");
    char received[16] = "";
    cr_assert_eq(read(peer_fd, received, sizeof received - 1), 6);
    cr_assert_str_eq(received, "ok\nok\n");
}

Test(connection, an_owner_can_hold_it_past_the_end_of_both_directions)
{
    held = CONNECTION_HOLD_UNTIL_CLOSED;
    open_pair(true);
    close(peer_fd);
    expect(CONNECTION_READ_CLOSED, "[end]");
    connection_send(&own, &answer);
    expect(CONNECTION_BOTH_CLOSED, "[end]");
}

Test(connection, one_that_awaits_events_lasts_until_the_peer_hangs_up)
{
    held = CONNECTION_HOLD_FOR_EVENTS;
    open_pair(true);
    shutdown(peer_fd, SHUT_WR);
    expect(CONNECTION_READ_CLOSED, "[end]");
    close(peer_fd);
    expect(CONNECTION_CLOSED, "[end][close][release]");
}

Test(connection, lines_wait_behind_a_reply_that_is_owed)
{
    held = CONNECTION_HOLD_FOR_REPLY;
    open_pair(true);
    send_text("a\n");
    expect(CONNECTION_OPEN, "");
    held = CONNECTION_HOLD_NONE;
    connection_resume(&own);
    expect(CONNECTION_OPEN, "a");
}

Test(connection, the_last_lines_of_a_dead_peer_are_handled)
{
    held = CONNECTION_HOLD_UNTIL_CLOSED;
    open_pair(true);
    connection_send(&own, &answer);
    send_text("a\nb\n");
    close(peer_fd);
    expect(CONNECTION_CLOSED, "ab[end][close][release]");
}

Test(connection, a_peer_that_reads_nothing_is_paused_until_its_output_is_dropped)
{
    open_pair(true);
    lengthen_answer();
    send_text("a\nb\n");
    expect(CONNECTION_OPEN, "a");
    cr_assert_geq(connection_unsent_bytes(&own), CONNECTION_PAUSE_BYTES);
    connection_end_input(&own);
    connection_unblock(&own);
    cr_assert_eq(own.state, CONNECTION_WRITE_CLOSED);
    expect(CONNECTION_CLOSED, "ab[end][close][release]");
}

Test(connection, a_line_that_could_not_be_made_ends_the_output_but_not_the_input)
{
    open_pair(true);
    connection_send(&own, &(buffer){.failed = true});
    send_text("a\n");
    expect(CONNECTION_WRITE_CLOSED, "a");
    char byte = 0;
    cr_assert_eq(read(peer_fd, &byte, 1), 0);
}

Test(connection, a_line_that_is_too_long_closes_it)
{
    open_pair(true);
    own.input.max_line_bytes = 4;
    send_text("too long\n");
    expect(CONNECTION_CLOSED, "[limit][close][release]");
}

Test(connection, no_line_follows_a_close_from_a_callback)
{
    open_pair(true);
    send_text("q\nb\n");
    expect(CONNECTION_CLOSED, "q[close][release]");
}

Test(connection, catching_up_needs_no_turn_of_the_loop)
{
    open_pair(true);
    send_text("a\nb\n");
    connection_catch_up(&own);
    cr_assert_str_eq(calls.data, "ab");
}

Test(connection, an_untrusted_peer_gets_a_line_a_turn_and_passes_no_descriptor)
{
    open_pair(false);
    const int fd = STDIN_FILENO;
    cr_assert_eq(channel_send(peer_fd, "a\nb\n", 4, &fd, 1), 4);
    uv_run(&loop, UV_RUN_NOWAIT);
    cr_assert_str_eq(calls.data, "a");
    expect(CONNECTION_OPEN, "ab");
    cr_assert_eq(own.input.fd_count, 0);
}
