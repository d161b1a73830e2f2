/* Flow control of a save in windows: the caller's thread fills a ring as fast as the daemon empties
 * it. Offsets count as if the slot held all the data.
 *
 *     WAITING <-> FILLING -> FILLED
 *        |           |
 *        +-----------+--> ABORTED -> ABORT_SENT
 */
#ifndef CKPTD_LIB_LEDGER_STREAM_WINDOW_H
#define CKPTD_LIB_LEDGER_STREAM_WINDOW_H

#include <stdbool.h>
#include <stdint.h>

typedef enum window_state {
    WINDOW_UNUSED,  /* the slot holds the whole save */
    WINDOW_WAITING, /* for a daemon to say that it takes data */
    WINDOW_FILLING,
    /* The save call has returned, so the tensors are gone and no other daemon can be fed. */
    WINDOW_FILLED,
    WINDOW_ABORTED, /* before the last piece */
    WINDOW_ABORT_SENT
} window_state;

/* Zeroed, it is unused. */
typedef struct stream_window {
    window_state state;
    uint64_t ring_bytes;
    uint64_t data_bytes;
    unsigned attempt; /* the rest starts afresh with each daemon */
    uint64_t filled_bytes;
    uint64_t announced_bytes;
    uint64_t consumed_bytes;
} stream_window;

stream_window stream_window_make(uint64_t ring_bytes, uint64_t data_bytes);

/* ---- For the caller's thread ---- */

/* How much may be copied now, at filled_bytes. Such a piece does not wrap, and ends at a multiple
 * of `alignment` if the ring and the data do. */
uint64_t stream_window_room(const stream_window *self, uint64_t alignment);

/* The piece that began during `attempt` is in the ring. It counts, and the result is true, only if
 * that attempt goes on. */
bool stream_window_fill(stream_window *self, unsigned attempt, uint64_t size_bytes);

/* The save call is returning. */
void stream_window_end(stream_window *self);

bool stream_window_has_ended(const stream_window *self);
bool stream_window_is_aborted(const stream_window *self);

/* ---- For the connection's thread ---- */

/* Whether the daemon has yet to hear of a piece, or of the abort. */
bool stream_window_has_news(const stream_window *self);

/* Counts the next of those as sent. The abort comes last, and shows in the state. */
void stream_window_announce(stream_window *self);

/* The daemon takes data, and has read so much. */
void stream_window_consume(stream_window *self, uint64_t consumed_bytes);

/* The daemon is gone. */
void stream_window_rewind(stream_window *self);

#endif
