#include "client/lib/staging/streaming.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/staging/device_waiter.h"
#include "common/tensor/strided.h"
#include "common/util/text.h"

#define MAX_PIECE_BYTES (32 * MIB)

typedef struct feeder {
    ckptd *handle;
    const plan *made; /* without the next two */
    copy_list reordered_on_host;
    copy_list reordered_on_devices;
    slot *place;
    waiter wait;
} feeder;

/* A device's tensor, of which ranges land in the piece. That memory is pinned, and outlives a copy
 * that is stuck. */
typedef struct download {
    feeder *owner;
    cuda_copy whole;
    char *landing;
} download;

/* Without the mutex, as are the next three. */
static ckptd_code download_range(void *context, uint64_t offset, uint64_t size_bytes,
                                 ckptd_error *error)
{
    const download *self = context;
    ckptd *handle = self->owner->handle;
    slot *place = self->owner->place;
    cuda_copy range = self->whole;
    range.source = (const char *)range.source + offset;
    range.target = self->landing;
    range.size_bytes = size_bytes;
    cuda_batch *copies = NULL;
    ckptd_code code = cuda_stage_start(handle->stager, place->pins, &range, 1, &copies, error);
    pthread_mutex_lock(&handle->mutex);
    code = device_waiter_await(handle, code, copies, place, &self->owner->wait, error);
    pthread_mutex_unlock(&handle->mutex);
    return code;
}

/* Puts what the piece has of the list's tensors in `rows`, which is laid out like the piece. */
static ckptd_code gather(feeder *self, const copy_list *list, const copy_range *piece, char *rows,
                         ckptd_error *error)
{
    size_t first = 0;
    size_t end = 0;
    copy_list_find(list, piece, &first, &end);
    for (size_t i = first; i < end; i++) {
        const placed_copy *each = &list->all.items[i];
        const uint64_t from = size_max(piece->from, each->offset);
        const uint64_t size_bytes =
            size_min(piece->to, each->offset + each->copy.size_bytes) - from;
        char *target = rows + (from - piece->from);
        strided order;
        strided_of(each->reordered, &order);
        if (each->reordered->memory == CKPTD_HOST) {
            strided_gather(&order, each->copy.source, from - each->offset, size_bytes, target);
            continue;
        }
        download device = {self, each->copy, piece->target};
        const strided_source source = {download_range, &device, piece->target,
                                       piece->to - piece->from};
        TRY(strided_gather_from(&order, &source, from - each->offset, size_bytes, target, error));
    }
    return CKPTD_OK;
}

/* It overwrites all of the piece, so it comes before the other copies. */
static ckptd_code gather_from_devices(feeder *self, const copy_range *piece, ckptd_error *error)
{
    size_t first = 0;
    size_t end = 0;
    copy_list_find(&self->reordered_on_devices, piece, &first, &end);
    if (first == end) {
        return CKPTD_OK;
    }
    char *rows = calloc(piece->to - piece->from, 1);
    if (rows == NULL) {
        return error_no_memory(error);
    }
    const ckptd_code code = gather(self, &self->reordered_on_devices, piece, rows, error);
    if (code == CKPTD_OK) {
        memcpy(piece->target, rows, piece->to - piece->from);
    }
    free(rows);
    return code;
}

static ckptd_code start_piece(feeder *self, const copy_range *piece, cuda_batch **copies,
                              ckptd_error *error)
{
    const ckptd *handle = self->handle;
    TRY(gather_from_devices(self, piece, error));
    TRY(gather(self, &self->reordered_on_host, piece, piece->target, error));
    return layout_copy(self->made, piece, handle->stager, self->place->pins, handle->threads,
                       copies, error);
}

/* Copies data bytes [from, to), which do not wrap, to their place in the ring. */
static ckptd_code copy_piece(feeder *self, const copy_range *piece, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pthread_mutex_unlock(&handle->mutex);
    cuda_batch *copies = NULL;
    const ckptd_code code = start_piece(self, piece, &copies, error);
    pthread_mutex_lock(&handle->mutex);
    return device_waiter_await(handle, code, copies, self->place, &self->wait, error);
}

/* It never ends within an element. */
static copy_range next_piece(const window *ring, const slot *place)
{
    const uint64_t from = ring->filled_bytes;
    const uint64_t in_ring = from % ring->ring_bytes;
    uint64_t size_bytes = size_min(ring->ring_bytes - in_ring, ring->data_bytes - from);
    size_bytes = size_min(size_bytes, size_min(ring->ring_bytes / 4, MAX_PIECE_BYTES));
    const uint64_t room_bytes =
        ring->consumed_bytes / LAYOUT_ALIGNMENT * LAYOUT_ALIGNMENT + ring->ring_bytes - from;
    return (copy_range){from, from + (ring->is_open ? size_min(size_bytes, room_bytes) : 0),
                        place->bytes + in_ring};
}

/* The link may settle the save whenever the mutex is released, so it is looked up afresh. */
static ckptd_code feed_pieces(feeder *self, uint64_t sequence, ckptd_error *error)
{
    ckptd *handle = self->handle;
    for (pending *save = NULL;
         (save = ledger_find(&handle->saves, sequence)) != NULL && save->place != NULL;) {
        const copy_range piece = next_piece(&save->ring, self->place);
        const unsigned attempt = save->ring.attempt;
        if (piece.from == piece.to) {
            TRY(handle_pause(handle, &self->wait, "the daemon to write a save in windows", error));
            continue;
        }
        TRY(copy_piece(self, &piece, error));
        save = ledger_find(&handle->saves, sequence);
        if (save != NULL && save->place != NULL && save->ring.attempt == attempt) {
            save->ring.filled_bytes = piece.to;
            connection_wake(handle);
        }
        TRY(handle_poll(handle, &self->wait, "a save in windows", error));
    }
    return CKPTD_OK;
}

static ckptd_code feed(ckptd *handle, plan *made, uint64_t sequence, slot *place,
                       ckptd_error *error)
{
    feeder self = {.handle = handle, .made = made, .place = place, .wait = handle_waiter(handle)};
    const bool is_split = copy_list_move_reordered(&made->from_host, &self.reordered_on_host) &&
                          copy_list_move_reordered(&made->from_devices, &self.reordered_on_devices);
    const ckptd_code code = is_split ? feed_pieces(&self, sequence, error) : error_no_memory(error);
    copy_list_free(&self.reordered_on_devices);
    copy_list_free(&self.reordered_on_host);
    return code;
}

ckptd_code streaming_feed(ckptd *handle, plan *made, uint64_t sequence, ckptd_error *error)
{
    slot *place = ledger_find(&handle->saves, sequence)->place;
    const uint64_t count = ++handle->stats.saves_windowed;
    if (handle_is_worth_warning(count)) {
        handle_warn(
            handle,
            "%s: there is memory for a slot of only %s, and the state takes %s, so each save "
            "waits for the disk (%" PRIu64 " so far). Give the job more memory, or the "
            "daemon a larger --memory",
            handle->run.path, text_size(place->size_bytes).text,
            text_size(made->layout.raw_bytes).text, count);
    }
    place->users++;
    const ckptd_code code = feed(handle, made, sequence, place, error);
    slot_pool_give_back(handle, place);
    pending *save = ledger_find(&handle->saves, sequence);
    if (save == NULL) {
        return ledger_report(&handle->saves, sequence, error);
    }
    save->ring.is_fed = false;
    save->reported = save->ring.filled_bytes < save->ring.data_bytes;
    if (save->reported) {
        save->unfed = *error;
    }
    connection_wake(handle);
    return save->reported ? error_suffix(error, "; step %" PRId64 " is given up", save->step)
                          : code;
}
