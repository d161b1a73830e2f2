#include "tests/support/c/peer.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util/forkguard.h"
#include "proto/address.h"
#include "proto/message.h"
#include "tests/support/c/fixture.h"

enum { PATIENCE_MS = 60000, ALIGNMENT = 64 };

void peer_connect(peer *self)
{
    *self = (peer){
        .input.max_line_bytes = MESSAGE_MAX_REPLY_BYTES,
        .run = {.fd = -1},
        .era = {.run_lock_fd = -1, .live_fd = -1},
    };
    address place;
    MUST(address_resolve(fixture_socket(), &place, &fixture_error));
    MUST(address_connect(&place, true, &self->fd, &fixture_error));
}

void peer_close(peer *self)
{
    forkguard_close(&self->fd);
    inbox_clear(&self->input);
    cJSON_Delete(self->message);
    self->message = NULL;
    epoch_end(&self->run, &self->era, false);
    folder_close(&self->run);
}

static void await(const peer *self, short events)
{
    struct pollfd ready = {self->fd, events, 0};
    cr_assert_eq(poll(&ready, 1, PATIENCE_MS), 1, "the daemon is silent");
}

void peer_send(peer *self, const char *text, const int *fds, size_t fd_count)
{
    for (size_t left = strlen(text); left > 0;) {
        await(self, POLLOUT);
        const ssize_t sent = channel_send(self->fd, text, left, fds, fd_count);
        if (sent < 0) {
            return;
        }
        fd_count = sent > 0 ? 0 : fd_count;
        text += sent;
        left -= (size_t)sent;
    }
}

static ckptd_code hear_any(peer *self)
{
    const char *line = NULL;
    size_t length = 0;
    while (!inbox_next_line(&self->input, &line, &length)) {
        if (self->input.ended) {
            return error_set(&fixture_error, CKPTD_ERR_CLOSED, "the daemon hung up");
        }
        bool idle = false;
        await(self, POLLIN);
        MUST(inbox_receive(&self->input, self->fd, &idle, &fixture_error));
    }
    cJSON_Delete(self->message);
    MUST(json_parse(line, length, CKPTD_ERR_PROTOCOL, &self->message, &fixture_error));
    return CKPTD_OK;
}

static bool heard_event(const peer *self, const char *name)
{
    const char *event = cJSON_GetStringValue(json_find(self->message, "event"));
    return event != NULL && strcmp(event, name) == 0;
}

ckptd_code peer_hear(peer *self)
{
    do {
        TRY(hear_any(self));
        if (heard_event(self, "warning")) {
            fixture_hooks().warn(NULL, cJSON_GetStringValue(json_find(self->message, "message")));
        }
    } while (heard_event(self, "progress") || heard_event(self, "warning"));
    const ckptd_code code = message_read_error(self->message, &fixture_error);
    if (json_find(self->message, "event") == NULL) {
        const cJSON *ok = json_find(self->message, "ok");
        cr_assert(code == CKPTD_OK ? cJSON_IsTrue(ok) : cJSON_IsFalse(ok), "\"ok\" is wrong");
    }
    return code;
}

ckptd_code peer_ask(peer *self, const char *text, const int *fds, size_t fd_count)
{
    peer_send(self, text, fds, fd_count);
    return peer_hear(self);
}

static void send_message(peer *self, json_out *out, const int *fds, size_t fd_count)
{
    buffer text = {0};
    json_end(out, &text);
    peer_send(self, text.data, fds, fd_count);
    buffer_free(&text);
}

ckptd_code peer_open_run(peer *self, const char *path)
{
    const ckptd_hooks hooks = fixture_hooks();
    TRY(folder_create(path, &self->run, &fixture_error));
    TRY(epoch_begin(&self->run, 1, PATIENCE_MS, &hooks, &self->era, &fixture_error));
    self->meta = (save_meta){
        .epoch = self->era.number, .sequence = 1, .writer = token_make(), .lineage = 1, .ranks = 1};
    json_out out = message_request("open");
    json_add_count(&out, out.root, "protocol", PROTOCOL_VERSION);
    json_add_text(&out, out.root, "path", path);
    json_add_count(&out, out.root, "epoch", self->meta.epoch);
    json_add_text(&out, out.root, "writer", self->meta.writer.text);
    send_message(self, &out, (int[]){self->run.fd, self->era.live_fd}, 2);
    return peer_hear(self);
}

static void put(int fd, const void *data, uint64_t size, uint64_t offset)
{
    cr_assert(size == 0 || pwrite(fd, data, size, (off_t)offset) == (ssize_t)size);
}

peer_slot peer_make_slot(const test_state *state, bool sealed)
{
    peer_slot slot = {.fd = memfd_create("peer", MFD_CLOEXEC | MFD_ALLOW_SEALING)};
    arena memory = {0};
    table layout = {.tensors = state->items, .count = state->count};
    layout.offsets = arena_alloc(&memory, (state->count + 1) * sizeof *layout.offsets);
    for (size_t i = 0; i < state->count; i++) {
        layout.offsets[i] = slot.table_offset;
        put(slot.fd, state->items[i].data, state->items[i].size_bytes, slot.table_offset);
        slot.table_offset += size_round_up(state->items[i].size_bytes, ALIGNMENT);
    }
    slot.table_bytes = slot_table_size(&layout);
    void *bytes = arena_alloc(&memory, slot.table_bytes);
    slot_table_write(&layout, bytes);
    put(slot.fd, bytes, slot.table_bytes, slot.table_offset);
    arena_free(&memory);
    cr_assert(!sealed || fcntl(slot.fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    return slot;
}

void peer_send_save(peer *self, int64_t step, const peer_slot *slot)
{
    self->meta.step = step;
    json_out out = message_request("save");
    meta_write(&self->meta, &out, out.root);
    json_add_text(&out, out.root, "codec", "auto");
    json_add_count(&out, out.root, "slot", 0);
    json_add_count(&out, out.root, "table_offset", slot->table_offset);
    json_add_count(&out, out.root, "table_bytes", slot->table_bytes);
    send_message(self, &out, &slot->fd, slot->fd >= 0);
    self->meta.sequence++;
}

ckptd_code peer_await_save(peer *self)
{
    TRY(peer_hear(self));
    TRY(peer_hear(self));
    cr_assert(heard_event(self, "durable"));
    return CKPTD_OK;
}

ckptd_code peer_save(peer *self, int64_t step, const peer_slot *slot)
{
    peer_send_save(self, step, slot);
    return peer_await_save(self);
}
