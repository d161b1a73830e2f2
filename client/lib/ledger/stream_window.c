#include "client/lib/ledger/stream_window.h"

#include <assert.h>

#include "common/util/size.h"
#include "common/util/state_machine.h"

#define MAX_PIECE_BYTES (32 * MIB)

static const state_row rows[] = {
    [WINDOW_UNUSED] = {"unused", 0},
    [WINDOW_WAITING] = {"waiting", STATE_BIT(WINDOW_FILLING) | STATE_BIT(WINDOW_ABORTED)},
    [WINDOW_FILLING] = {"filling", STATE_BIT(WINDOW_WAITING) | STATE_BIT(WINDOW_FILLED) |
                                       STATE_BIT(WINDOW_ABORTED)},
    [WINDOW_FILLED] = {"filled", 0},
    [WINDOW_ABORTED] = {"aborted", STATE_BIT(WINDOW_ABORT_SENT)},
    [WINDOW_ABORT_SENT] = {"abort sent", 0},
};
static const state_machine life_cycle = {"stream window", rows, COUNT_OF(rows)};

static void move(stream_window *self, window_state to)
{
    STATE_MOVE(&life_cycle, self->state, to);
}

stream_window stream_window_make(uint64_t ring_bytes, uint64_t data_bytes)
{
    assert(ring_bytes > 0 && data_bytes > 0);
    return (stream_window){
        .state = WINDOW_WAITING, .ring_bytes = ring_bytes, .data_bytes = data_bytes};
}

uint64_t stream_window_room(const stream_window *self, uint64_t alignment)
{
    if (self->state != WINDOW_FILLING) {
        return 0;
    }
    const uint64_t from = self->filled_bytes;
    const uint64_t free_bytes =
        self->consumed_bytes / alignment * alignment + self->ring_bytes - from;
    const uint64_t unwrapped_bytes = self->ring_bytes - from % self->ring_bytes;
    const uint64_t piece_bytes = size_min(self->ring_bytes / 4, MAX_PIECE_BYTES);
    return size_min(size_min(free_bytes, unwrapped_bytes),
                    size_min(piece_bytes, self->data_bytes - from));
}

bool stream_window_fill(stream_window *self, unsigned attempt, uint64_t size_bytes)
{
    if (self->state != WINDOW_FILLING || self->attempt != attempt) {
        return false;
    }
    self->filled_bytes += size_bytes;
    assert(self->filled_bytes <= self->data_bytes);
    return true;
}

void stream_window_end(stream_window *self)
{
    move(self, self->filled_bytes == self->data_bytes ? WINDOW_FILLED : WINDOW_ABORTED);
}

bool stream_window_has_ended(const stream_window *self)
{
    return self->state == WINDOW_FILLED || stream_window_is_aborted(self);
}

bool stream_window_is_aborted(const stream_window *self)
{
    return self->state == WINDOW_ABORTED || self->state == WINDOW_ABORT_SENT;
}

bool stream_window_has_news(const stream_window *self)
{
    return self->announced_bytes != self->filled_bytes || self->state == WINDOW_ABORTED;
}

void stream_window_announce(stream_window *self)
{
    if (self->announced_bytes == self->filled_bytes) {
        move(self, WINDOW_ABORT_SENT);
    }
    self->announced_bytes = self->filled_bytes;
}

void stream_window_consume(stream_window *self, uint64_t consumed_bytes)
{
    if (self->state == WINDOW_WAITING) {
        move(self, WINDOW_FILLING);
    }
    self->consumed_bytes =
        size_min(size_max(self->consumed_bytes, consumed_bytes), self->filled_bytes);
}

void stream_window_rewind(stream_window *self)
{
    if (self->state == WINDOW_FILLING) {
        move(self, WINDOW_WAITING);
    }
    self->attempt++;
    self->filled_bytes = self->announced_bytes = self->consumed_bytes = 0;
}
