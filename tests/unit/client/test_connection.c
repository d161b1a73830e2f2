/* The connection, under an owner whose whole protocol is "hello", answered by "yes" or "no". */
#include <string.h>

#include "client/lib/transport/connection.h"
#include "tests/unit/client/fixture.h"

static connection conn;
static mock_daemon mock;
static ckptd_error error;

static struct {
    bool has_work;
    bool has_greeted;
    unsigned sent;
    unsigned lost;
    ckptd_code gave_up;
} owner;

static bool review(void *context)
{
    (void)context;
    return owner.has_work;
}

static void compose(void *context, outgoing *message)
{
    (void)context;
    if (!owner.has_greeted) {
        buffer_append_text(&message->bytes, "hello\n");
        owner.has_greeted = true;
    }
}

static void on_sent(void *context)
{
    (void)context;
    owner.sent++;
}

static ckptd_code on_received(void *context, const char *line, size_t length, ckptd_error *refusal)
{
    (void)context;
    if (length != 3 || memcmp(line, "yes", 3) != 0) {
        return error_set(refusal, CKPTD_ERR_DENIED, "refused");
    }
    connection_note_accepted(&conn, 77, false);
    return CKPTD_OK;
}

static void on_lost(void *context)
{
    (void)context;
    owner.lost++;
    owner.has_greeted = false;
}

static void on_gave_up(void *context, const ckptd_error *cause)
{
    (void)context;
    owner.gave_up = cause->code;
    owner.has_work = false;
}

static void set_up(void)
{
    static const connection_callbacks callbacks = {review,      compose, on_sent,
                                                   on_received, on_lost, on_gave_up};
    fixture_init_sync();
    mock_init(&mock);
    connection_init(&conn, &test_sync, &callbacks, NULL);
    cr_assert_eq(connection_locate(&conn, mock.place.socket.sun_path, NULL, &error), CKPTD_OK);
    cr_assert_eq(connection_start(&conn, &error), CKPTD_OK);
    sync_lock(&test_sync);
}

static void tear_down(void)
{
    sync_unlock(&test_sync);
    fixture_stop_threads();
    connection_stop(&conn);
    sync_free(&test_sync);
    mock_free(&mock);
}

TestSuite(connection, .init = set_up, .fini = tear_down);

static void await_greeting(void)
{
    mock_accept(&mock);
    cr_assert_str_eq(mock_read(&mock), "hello");
    cr_assert_eq(conn.state, CONNECTION_OPENING);
}

static void connect_for_work(void)
{
    mock_listen(&mock);
    owner.has_work = true;
    connection_wake(&conn);
    await_greeting();
}

static void open_for_work(void)
{
    connect_for_work();
    mock_write(&mock, "yes");
    AWAIT(conn.state == CONNECTION_OPEN);
}

Test(connection, opens_for_work_and_stays_down_without_any)
{
    open_for_work();
    cr_assert_eq(conn.peer.pid, 77);
    cr_assert_eq(owner.sent, 1);
    owner.has_work = false;
    mock_hang_up(&mock);
    AWAIT(owner.lost == 1);
    cr_assert_eq(conn.state, CONNECTION_DOWN);
    cr_assert_eq(conn.peer.pid, 0);
    cr_assert_eq(conn.failures, 0);
}

Test(connection, greets_the_next_daemon_when_one_is_lost)
{
    open_for_work();
    mock_hang_up(&mock);
    await_greeting();
    cr_assert_eq(owner.lost, 1);
}

Test(connection, gives_up_after_three_attempts_if_no_daemon_was_ever_there)
{
    cr_assert_eq(connection_ensure(&conn, 0, &error), CKPTD_ERR_DAEMON);
    cr_assert_not_null(strstr(error.message, "CKPTD_AUTOSTART forbids"));
    cr_assert_eq(conn.failures, 3);
    cr_assert_eq(conn.state, CONNECTION_BACKOFF);
    cr_assert_eq(owner.gave_up, CKPTD_ERR_DAEMON);
}

Test(connection, keeps_trying_if_a_daemon_was_there_once)
{
    open_for_work();
    for (int i = 0; i < 5; i++) {
        mock_hang_up(&mock);
        await_greeting();
    }
    cr_assert_eq(conn.failures, 4);
    cr_assert_not_null(strstr(conn.problem.message, "hung up without an answer"));
    cr_assert_eq(owner.gave_up, CKPTD_OK);
}

Test(connection, gives_up_at_once_on_a_refusal_that_will_last)
{
    connect_for_work();
    mock_write(&mock, "no");
    AWAIT(owner.gave_up == CKPTD_ERR_DENIED);
    cr_assert_eq(conn.failures, 1);
    cr_assert_eq(conn.state, CONNECTION_BACKOFF);
    connection_wake(&conn);
    cr_assert_eq(conn.state, CONNECTION_DOWN);
}

Test(connection, leaves_by_half_closing_and_can_still_be_accepted)
{
    connect_for_work();
    connection_leave(&conn, &test_sync.config->hooks);
    cr_assert_null(mock_read(&mock));
    cr_assert_eq(conn.state, CONNECTION_UNANSWERED);
    mock_write(&mock, "yes");
    AWAIT(conn.state == CONNECTION_HALF_CLOSED);
    mock_hang_up(&mock);
    AWAIT(owner.lost == 1);
    cr_assert_eq(conn.state, CONNECTION_DOWN, "it connected again, for work that it had left");
}

Test(connection_table, no_daemon_can_accept_without_a_socket, ABORTS)
{
    connection_init(&conn, &test_sync, NULL, NULL);
    connection_note_accepted(&conn, 77, false);
}
