/* The caller's thread copies a piece whenever the ring has room, and the connection's thread tells
 * the daemon of it. The other thread may settle or release the save whenever the lock is free, so
 * the save is looked up afresh each time, and this thread is a user of the slot in its own right.
 *
 * When something fails:
 * - The daemon goes. The window is rewound, and the next daemon is fed from the start.
 * - A copy fails, or the wait times out or is interrupted, before the last piece. The save is
 *   aborted, since its tensors are gone once the call returns. After the last piece it goes on. */
#include "client/lib/session/windowed_save.h"

#include <assert.h>
#include <inttypes.h>

#include "client/lib/staging/streaming.h"
#include "common/util/text.h"

/* NULL once the save is settled or released. */
static stream_window *find_window(const ledger *saves, uint64_t sequence)
{
    pending_save *save = ledger_find(saves, sequence);
    return save != NULL && save->slot != NULL ? &save->window : NULL;
}

static ckptd_code feed_pieces(ckptd *handle, streaming_copy *copy, uint64_t sequence,
                              ckptd_error *error)
{
    for (stream_window *window = NULL; (window = find_window(&handle->saves, sequence)) != NULL;) {
        const uint64_t size_bytes = stream_window_room(window, LAYOUT_ALIGNMENT);
        if (size_bytes == 0) {
            TRY(waiter_pause(copy->wait, "the daemon to write a save in windows", error));
            continue;
        }
        const uint64_t from = window->filled_bytes;
        const copy_range piece = {from, from + size_bytes,
                                  copy->target->bytes + from % window->ring_bytes};
        const unsigned attempt = window->attempt;
        TRY(streaming_copy_piece(copy, &piece, error));
        window = find_window(&handle->saves, sequence);
        if (window != NULL && stream_window_fill(window, attempt, size_bytes)) {
            daemon_sync_wake(&handle->daemon);
        }
        TRY(waiter_poll(copy->wait, "a save in windows", error));
    }
    return CKPTD_OK;
}

static ckptd_code feed(ckptd *handle, save_layout *layout, uint64_t sequence, slot *ring,
                       ckptd_error *error)
{
    slot_retain(ring);
    waiter wait = waiter_begin(&handle->sync);
    streaming_copy copy;
    ckptd_code code = streaming_begin(&copy, layout, &handle->devices, ring, &wait, error);
    if (code == CKPTD_OK) {
        code = feed_pieces(handle, &copy, sequence, error);
    }
    streaming_end(&copy);
    slot_release(ring);
    sync_notify(&handle->sync);
    return code;
}

static void count_and_warn(ckptd *handle, const save_layout *layout, const slot *ring)
{
    const uint64_t count = ++handle->report.totals.saves_windowed;
    if (sync_is_worth_warning(count)) {
        sync_warn(&handle->sync,
                  "%s: there is memory for a slot of only %s, and the state takes %s, so each save "
                  "waits for the disk (%" PRIu64 " so far). Give the job more memory, or the "
                  "daemon a larger --memory",
                  handle->config.run_path, text_size(ring->size_bytes).text,
                  text_size(layout->table.raw_bytes).text, count);
    }
}

ckptd_code windowed_save_feed(ckptd *handle, save_layout *layout, uint64_t sequence,
                              ckptd_error *error)
{
    pending_save *save = ledger_find(&handle->saves, sequence);
    assert(save != NULL && save->window.state == WINDOW_WAITING);
    count_and_warn(handle, layout, save->slot);
    const ckptd_code code = feed(handle, layout, sequence, save->slot, error);

    save = ledger_find(&handle->saves, sequence);
    if (save == NULL) {
        return outcomes_report(&handle->saves.settled, sequence, error);
    }
    if (save->slot == NULL) {
        return code; /* released: only the outcome is still to come */
    }
    assert(code != CKPTD_OK);
    stream_window_end(&save->window);
    daemon_sync_wake(&handle->daemon);
    if (!stream_window_is_aborted(&save->window)) {
        return code;
    }
    pending_save_set_fault(save, error);
    return error_suffix(error, "; %s is given up", pending_save_describe(save).text);
}
