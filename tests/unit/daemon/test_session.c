/* A session with a real thread and a real directory, seen through its observer. */
#include <signal.h>

#include "daemon/session/session_table.h"
#include "tests/unit/daemon/support.h"

static uv_loop_t loop;
static server_state server;
static encode_pool encoders;
static snapshot_cache cache;
static budget memory;
static session_table sessions;

static buffer events; /* a word for each */
static size_t settled_count;
static ckptd_error last_warning;
static session_ending last_ending;

static void observe(void *context, const session_event *event)
{
    (void)context;
    static const char *const kinds[SESSION_EVENT_ENDED + 1] = {
        [SESSION_EVENT_ATTACHED] = "attached", [SESSION_EVENT_STAGED] = "staged",
        [SESSION_EVENT_STARTED] = "started",   [SESSION_EVENT_SUPERSEDED] = "superseded",
        [SESSION_EVENT_WARNING] = "warning",   [SESSION_EVENT_ENDED] = "ended"};
    static const char *const outcomes[] = {
        [JOB_DONE] = "done", [JOB_FAILED] = "failed", [JOB_CANCELLED] = "cancelled"};
    const char *word = kinds[event->kind];
    if (event->kind == SESSION_EVENT_SETTLED) {
        word = outcomes[event->about->state];
        settled_count++;
    } else if (event->kind == SESSION_EVENT_WARNING) {
        last_warning = *event->warning;
    }
    last_ending = event->source->ending;
    if (word != NULL) {
        buffer_printf(&events, "%s%s", events.size > 0 ? " " : "", word);
    }
}

static void begin(void)
{
    example_run_begin();
    cr_assert_eq(uv_loop_init(&loop), 0);
    MUST(encode_pool_start(&encoders, &(encode_pool_options){.workers = 1}, &test_error));
    snapshot_cache_init(&cache, 60000);
    memory = (budget){.limit_bytes = GIB, .cache = &cache};
    session_table_init(
        &sessions, &(session_services){&loop, &server, &encoders, &memory, &cache, observe, NULL});
}

static void end(void)
{
    run_ready(&loop);
    cr_assert_eq(uv_loop_close(&loop), 0);
    cr_assert_eq(memory.granted_bytes, 0);
    snapshot_cache_close(&cache);
    encode_pool_stop(&encoders);
    buffer_free(&events);
    example_run_end();
}

TestSuite(session, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static open_request opened;

static session *create(void)
{
    int fds[2];
    opened = example_open(fds).open;
    session *created = NULL;
    MUST(session_create(&sessions, &opened, fds[0], fds[1], &created, &test_error));
    return created;
}

static session *attach(void)
{
    session *created = create();
    session_attach(created, 100);
    return created;
}

static void enqueue(session *target, request_message asked)
{
    MUST(session_enqueue(target, example_job(asked), &test_error));
}

static void finish(session *target)
{
    session_finish(target);
    RUN_UNTIL(&loop, sessions.count == 0);
}

static request_message in_memory(uint64_t sequence)
{
    request_message asked = example_save(sequence);
    asked.save.memory_only = true;
    return asked;
}

static request_message in_windows(uint64_t sequence)
{
    request_message asked = example_save(sequence);
    asked.save.ring_bytes = MESSAGE_MIN_RING_BYTES;
    asked.save.data_bytes = GIB;
    return asked;
}

Test(session, a_trainer_saves_and_closes)
{
    session *own = attach();
    cr_assert_eq(own->state, SESSION_ATTACHED);
    session_reserve(own, &(reserve_request){EXAMPLE_SLOT_BYTES, 2, .room_bytes = GIB});
    cr_assert_eq(memory.granted_bytes, 2 * EXAMPLE_SLOT_BYTES);
    enqueue(own, example_save(1));
    session_note_close(own, false);
    session_finish(own);
    cr_assert_eq(own->state, SESSION_FINISHING);
    finish(own);
    cr_assert_str_eq(events.data, "attached staged started done ended");
    cr_assert_eq(last_ending, SESSION_ENDING_CLOSED);
    cr_assert_eq(example_run_count(), 1);
    cr_assert_eq(cache.count, 0);
}

Test(session, a_dead_trainers_held_save_is_written_and_its_slot_goes_to_the_next)
{
    session *own = attach();
    enqueue(own, in_memory(1));
    finish(own);
    cr_assert_eq(last_ending, SESSION_ENDING_LOST);
    cr_assert_eq(example_run_count(), 1);

    session *next = attach();
    const snapshot_slot *slot = session_inherit(next);
    cr_assert_not_null(slot);
    cr_assert_eq(slot->step, 10);
    cr_assert_eq(memory.granted_bytes, EXAMPLE_SLOT_BYTES);
    cr_assert_eq(cache.count, 0);
    finish(next);
    cr_assert_eq(cache.count, 1);
}

Test(session, a_durable_save_supersedes_the_held_one)
{
    session *own = attach();
    enqueue(own, in_memory(1));
    enqueue(own, example_save(2));
    finish(own);
    cr_assert_str_eq(events.data, "attached staged staged started superseded done ended");
    cr_assert_eq(example_run_count(), 1);
}

Test(session, a_failure_that_nobody_heard_warns_the_next_trainer)
{
    example_run_fence();
    session *own = attach();
    enqueue(own, example_save(1));
    enqueue(own, example_removal(2, 1));
    finish(own);
    finish(attach());
    cr_assert_str_eq(events.data, "attached staged started failed started cancelled ended "
                                  "attached warning ended");
    cr_assert_eq(last_warning.code, CKPTD_ERR_FENCED);
}

Test(session, a_trainer_that_lost_its_connection_attaches_again)
{
    session *own = attach();
    enqueue(own, example_save(1));
    session_finish(own);
    cr_assert_eq(session_table_find(&sessions, &opened), own);
    session_attach(own, 100);
    cr_assert_eq(own->ending, SESSION_ENDING_NONE);
    enqueue(own, example_save(1)); /* still queued, so it is dropped */
    RUN_UNTIL(&loop, settled_count == 1);
    enqueue(own, example_save(1)); /* over, so it is only acknowledged */
    finish(own);
    cr_assert_str_eq(events.data, "attached staged started attached done started done ended");
    cr_assert_eq(example_run_count(), 1);
}

Test(session, one_that_is_releasing_is_not_found)
{
    session *own = attach();
    session_finish(own);
    cr_assert_eq(own->state, SESSION_RELEASING);
    cr_assert_null(session_table_find(&sessions, &opened));
    finish(own);
}

Test(session, one_that_is_releasing_cannot_be_attached_to, .signal = SIGABRT)
{
    session *own = attach();
    session_finish(own);
    example_run_end(); /* since the abort skips .fini */
    session_attach(own, 100);
}

Test(session, a_stopping_daemon_cuts_off_a_save_in_windows)
{
    session *own = attach();
    job *windowed = example_job(in_windows(1));
    MUST(session_enqueue(own, windowed, &test_error));
    cr_assert_eq(session_fill(own, &(fill_request){1, 2 * GIB, false, NULL}, &test_error),
                 CKPTD_ERR_PROTOCOL);
    server = SERVER_DRAINING;
    session_finish(own);
    cr_assert_eq(windowed->stream, JOB_STREAM_CUT_OFF);
    finish(own);
    cr_assert_eq(last_ending, SESSION_ENDING_DAEMON_STOP);
}

Test(session, refuses_a_save_of_another_epoch_and_a_queue_that_is_too_long)
{
    session *own = attach();
    request_message foreign = example_save(1);
    foreign.save.meta.epoch = 2;
    cr_assert_eq(session_enqueue(own, example_job(foreign), &test_error), CKPTD_ERR_PROTOCOL);
    example_run_fence(); /* so that they end without a sync each */
    for (uint64_t sequence = 1; sequence <= MESSAGE_MAX_QUEUED; sequence++) {
        enqueue(own, example_save(sequence));
    }
    cr_assert_eq(session_enqueue(own, example_job(example_save(99)), &test_error), CKPTD_ERR_LIMIT);
    finish(own);
    cr_assert_eq(settled_count, MESSAGE_MAX_QUEUED);
}

Test(session, one_that_is_discarded_ends_unseen)
{
    session_discard(create());
    cr_assert_eq(sessions.count, 0);
    cr_assert_eq(events.size, 0);
}
