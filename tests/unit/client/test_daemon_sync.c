/* daemon_sync between a real ledger and slot pool, and a socket on which the test is the daemon. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "client/lib/session/daemon_sync.h"
#include "proto/events.h"
#include "proto/replies.h"
#include "tests/unit/client/fixture.h"

static mock_daemon mock;
static open_run run;
static ledger saves;
static slot_pool pool;
static trainer_report report;
static daemon_sync client;
static ckptd_error error;

static void on_memory_request(void *context)
{
    daemon_sync_wake(context);
}

static void set_up(void)
{
    fixture_init_sync();
    mock_init(&mock);
    mock_listen(&mock);
    run.folder.fd = run.epoch.live_fd = open(mock.folder, O_RDONLY | O_CLOEXEC);
    ledger_init(&saves);
    slot_pool_init(&pool, &test_sync, on_memory_request, &client);
    daemon_sync_init(&client, &test_sync, &run, &saves, &pool, &report);
    cr_assert_eq(daemon_sync_locate(&client, mock.place.socket.sun_path, NULL, &error), CKPTD_OK);
    cr_assert_eq(slot_pool_start(&pool, &error), CKPTD_OK);
    cr_assert_eq(daemon_sync_start(&client, &error), CKPTD_OK);
    sync_lock(&test_sync);
    const slot_request wanted = {.size_bytes = KIB, .slots = 2};
    cr_assert_eq(slot_pool_prepare(&pool, &wanted, SLOT_POOL_NO_DEVICE, &error), CKPTD_OK);
}

static void tear_down(void)
{
    sync_unlock(&test_sync);
    fixture_stop_threads();
    daemon_sync_stop(&client);
    library_thread_join(&pool.thread);
    slot_pool_free(&pool);
    ledger_free(&saves);
    sync_free(&test_sync);
    close(run.folder.fd);
    mock_free(&mock);
}

TestSuite(daemon_sync, .init = set_up, .fini = tear_down);

/* Its messages are only the words "the save" and "the await". Returns its slot. */
static const slot *submit(pending_intent intent)
{
    pending_save *save = pending_save_create(intent);
    if (save == NULL || ledger_make_room(&saves, &error) != CKPTD_OK) {
        abort();
    }
    save->sequence = saves.last_sequence + 1;
    save->step = 10;
    save->slot = slot_pool_take(&pool);
    buffer_append_text(&save->message, "the save\n");
    buffer_append_text(&save->await_message, "the await\n");
    daemon_sync_submit(&client, save, false, false);
    return save->slot;
}

static void expect(const char *text)
{
    const char *line = mock_read(&mock);
    cr_assert(line != NULL && strstr(line, text) != NULL, "%s came in place of %s",
              line != NULL ? line : "the end", text);
}

static void send_line(buffer *line)
{
    cr_assert_eq(channel_send(mock.fd, line->data, line->size, NULL, 0), (ssize_t)line->size);
    buffer_free(line);
}

static void send_reply(reply_message reply)
{
    buffer line = {0};
    reply_encode(&reply, &line);
    send_line(&line);
}

static void send_event(event_message event)
{
    buffer line = {0};
    event_encode(&event, &line);
    send_line(&line);
}

static void accept_job(void)
{
    mock_accept(&mock);
    expect("\"op\":\"open\"");
    send_reply((reply_message){.op = REQUEST_OPEN,
                               .open.daemon = {"0", PROTOCOL_VERSION, 77, DAEMON_KIND_FOREGROUND}});
    expect("\"held\":true");
    AWAIT(connection_is_accepted(&client.conn));
}

Test(daemon_sync, opens_then_reserves_then_saves_and_frees_the_slot_with_the_outcome)
{
    const slot *used = submit(INTENT_WRITE);
    accept_job();
    expect("the save");
    cr_assert_eq(mock.input.fd_count, 3, "the run, its lock and the slot");
    cr_assert_eq(ledger_state(&saves, 1), CKPTD_STAGED);
    send_event((event_message){
        .kind = EVENT_DURABLE, .sequence = 1, .durable = {.checkpoint = "c", .raw_bytes = 5}});
    AWAIT(ledger_state(&saves, 1) == CKPTD_DURABLE);
    cr_assert_eq(used->state, SLOT_FREE);
    cr_assert_eq(client.last_raw_bytes, 5);
}

Test(daemon_sync, tells_the_next_daemon_of_the_save_and_its_flush)
{
    submit(INTENT_KEEP);
    daemon_sync_flush(&client, UINT64_MAX);
    for (int daemons = 0; daemons < 2; daemons++) {
        mock_hang_up(&mock);
        accept_job();
        expect("the save");
        expect("\"op\":\"flush\"");
    }
    cr_assert(fixture_was_warned("before step 10 was durable; sending it again"));
}

Test(daemon_sync, asks_the_next_daemon_only_for_the_outcome_of_a_released_save)
{
    const slot *used = submit(INTENT_WRITE);
    accept_job();
    expect("the save");
    send_event((event_message){.kind = EVENT_RELEASED, .sequence = 1});
    AWAIT(used->state == SLOT_FREE);
    mock_hang_up(&mock);
    accept_job();
    expect("the await");
    cr_assert_eq(mock.input.fd_count, 2, "a slot came with it");
}

Test(daemon_sync, fails_a_save_that_outlives_five_daemons_and_keeps_that_for_the_report)
{
    submit(INTENT_WRITE);
    for (int daemons = 0; daemons < 5; daemons++) {
        accept_job();
        expect("the save");
        mock_hang_up(&mock);
    }
    AWAIT(ledger_state(&saves, 1) == CKPTD_FAILED);
    cr_assert_eq(report.failure_count, 1);
    cr_assert_not_null(strstr(report.failure.message, "for the 5th time"));
}

Test(daemon_sync, a_refused_save_fails_alone)
{
    submit(INTENT_WRITE);
    submit(INTENT_WRITE);
    accept_job();
    expect("the save");
    expect("the save");
    send_reply(
        (reply_message){.op = REQUEST_SAVE, .error = {CKPTD_ERR_LIMIT, "too much"}, .sequence = 1});
    AWAIT(ledger_state(&saves, 1) == CKPTD_FAILED);
    cr_assert_eq(outcomes_report(&saves.settled, 1, &error), CKPTD_ERR_LIMIT);
    cr_assert_str_eq(error.message, "saving step 10: too much");
    cr_assert_eq(ledger_state(&saves, 2), CKPTD_STAGED);
    cr_assert(connection_is_accepted(&client.conn));
}

Test(daemon_sync, a_grant_that_was_not_asked_for_ends_the_connection)
{
    submit(INTENT_WRITE);
    accept_job();
    send_reply(
        (reply_message){.op = REQUEST_RESERVE, .reserve = {.slot_bytes = 2 * MIB, .slots = 1}});
    AWAIT(ledger_state(&saves, 1) == CKPTD_FAILED);
    cr_assert_eq(outcomes_report(&saves.settled, 1, &error), CKPTD_ERR_PROTOCOL);
    cr_assert_eq(pool.memory.slots, 2);
}

Test(daemon_sync, sends_one_report_at_a_time)
{
    submit(INTENT_WRITE);
    accept_job();
    expect("the save");
    trainer_report_stall(&report, 1000);
    daemon_sync_offer_report(&client);
    expect("\"stalls_us\":[1]");

    /* The connection takes a turn for this save, and must hold the second stall back. */
    trainer_report_stall(&report, 2000);
    daemon_sync_offer_report(&client);
    submit(INTENT_WRITE);
    expect("the save");
    trainer_report_stall(&report, 3000);
    send_reply((reply_message){.op = REQUEST_REPORT});
    expect("\"stalls_us\":[2,3]");
}
