#include "client/lib/ledger/stream_window.h"
#include "common/util/size.h"
#include "tests/unit/client/fixture.h"

enum { ALIGNMENT = 64 };

static stream_window filling(void)
{
    stream_window window = stream_window_make(8 * MIB, 11 * MIB);
    stream_window_consume(&window, 0);
    return window;
}

static void fill_all_room(stream_window *window)
{
    for (uint64_t room = 0; (room = stream_window_room(window, ALIGNMENT)) > 0;) {
        cr_assert(stream_window_fill(window, window->attempt, room));
    }
}

Test(stream_window, has_no_room_until_the_daemon_takes_data)
{
    stream_window window = stream_window_make(8 * MIB, 11 * MIB);
    cr_assert_eq(stream_window_room(&window, ALIGNMENT), 0);
    stream_window_consume(&window, 0);
    cr_assert_eq(stream_window_room(&window, ALIGNMENT), 2 * MIB);
}

Test(stream_window, never_overwrites_what_the_daemon_has_not_read)
{
    stream_window window = filling();
    fill_all_room(&window);
    cr_assert_eq(window.filled_bytes, 8 * MIB);
    stream_window_consume(&window, ALIGNMENT + 1);
    cr_assert_eq(stream_window_room(&window, ALIGNMENT), ALIGNMENT);
}

Test(stream_window, believes_no_more_than_was_filled_and_never_goes_back)
{
    stream_window window = filling();
    stream_window_fill(&window, window.attempt, MIB);
    stream_window_consume(&window, 5 * MIB);
    cr_assert_eq(window.consumed_bytes, MIB);
    stream_window_consume(&window, 1);
    cr_assert_eq(window.consumed_bytes, MIB);
}

Test(stream_window, ends_filled_after_the_last_piece)
{
    stream_window window = filling();
    fill_all_room(&window);
    stream_window_consume(&window, 8 * MIB);
    fill_all_room(&window);
    stream_window_end(&window);
    cr_assert_eq(window.state, WINDOW_FILLED);
    stream_window_announce(&window);
    cr_assert_not(stream_window_has_news(&window));
}

Test(stream_window, announces_its_pieces_before_the_abort)
{
    stream_window window = filling();
    stream_window_fill(&window, window.attempt, MIB);
    stream_window_end(&window);
    stream_window_announce(&window);
    cr_assert_eq(window.state, WINDOW_ABORTED);
    stream_window_announce(&window);
    cr_assert_eq(window.state, WINDOW_ABORT_SENT);
    cr_assert_not(stream_window_has_news(&window));
}

Test(stream_window, a_piece_for_the_last_daemon_does_not_count_for_the_next)
{
    stream_window window = filling();
    stream_window_fill(&window, window.attempt, MIB);
    const unsigned attempt = window.attempt;
    stream_window_rewind(&window);
    stream_window_consume(&window, 0);
    cr_assert_not(stream_window_fill(&window, attempt, MIB));
    cr_assert_eq(window.filled_bytes, 0);
}

Test(stream_window, cannot_end_twice, ABORTS)
{
    stream_window window = filling();
    stream_window_end(&window);
    stream_window_end(&window);
}
