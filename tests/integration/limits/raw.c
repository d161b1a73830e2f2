#include "tests/integration/limits/raw.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/address.h"
#include "proto/message.h"
#include "tests/support/c/fixture.h"

#define RING_BYTES MESSAGE_MIN_RING_BYTES

void raw_connect_as_other(peer *peers, size_t count)
{
    address place;
    MUST(address_resolve(fixture_socket(), &place, &fixture_error));
    for (size_t i = 0; i < count; i++) {
        peers[i] = (peer){.fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0),
                          .input.max_line_bytes = MESSAGE_MAX_REPLY_BYTES,
                          .run.fd = -1,
                          .era = {.run_lock_fd = -1, .live_fd = -1}};
    }
    const pid_t child = fork();
    if (child == 0) {
        int result = 0;
        for (size_t i = 0; i < count; i++) {
            result |= connect(peers[i].fd, (struct sockaddr *)&place.socket, sizeof place.socket);
        }
        _exit(result != 0);
    }
    cr_assert_eq(fixture_signal(child, 0), 0);
}

ckptd_code raw_open(peer *self)
{
    folder here;
    MUST(folder_open(".", &here, &fixture_error));
    char text[128];
    snprintf(text, sizeof text,
             "{\"op\":\"open\",\"protocol\":%d,\"path\":\".\",\"epoch\":1,\"writer\":\"%s\"}\n",
             PROTOCOL_VERSION, token_make().text);
    peer_send(self, text, (int[]){here.fd, here.fd}, 2);
    folder_close(&here);
    return peer_hear(self);
}

static ckptd_code hear_reply(peer *self)
{
    ckptd_code code = CKPTD_OK;
    do {
        code = peer_hear(self);
    } while (code == CKPTD_OK && json_find(self->message, "event") != NULL);
    return code;
}

ckptd_code raw_save(peer *self, const peer_slot *slot, const char *fields)
{
    self->meta.step++;
    json_out out = message_request("save");
    meta_write(&self->meta, &out, out.root);
    self->meta.sequence++;
    buffer text = {0};
    json_end(&out, &text);
    text.size -= strlen("}\n");
    buffer_printf(&text,
                  ",\"codec\":\"auto\",\"slot\":0,\"table_offset\":%" PRIu64
                  ",\"table_bytes\":%" PRIu64 "%s}\n",
                  slot->table_offset, slot->table_bytes, fields);
    peer_send(self, text.data, &slot->fd, 1);
    buffer_free(&text);
    return hear_reply(self);
}

static void fill(peer *self, uint64_t sequence, uint64_t filled_bytes)
{
    char text[128];
    snprintf(text, sizeof text,
             "{\"op\":\"fill\",\"sequence\":%" PRIu64 ",\"filled_bytes\":%" PRIu64 "}\n", sequence,
             filled_bytes);
    peer_send(self, text, NULL, 0);
    MUST(hear_reply(self));
}

void raw_stall_in_windows(peer *self)
{
    test_state state = {0};
    state_add(&state, "large", CKPTD_FLOAT32, 2 * RING_BYTES / sizeof(float));
    state_fill(&state, 1);
    const peer_slot slot = peer_make_slot(&state, true);
    state_free(&state);
    char fields[64];
    snprintf(fields, sizeof fields, ",\"ring_bytes\":%" PRIu64 ",\"data_bytes\":%" PRIu64,
             RING_BYTES, 2 * RING_BYTES);
    MUST(raw_save(self, &slot, fields));
    close(slot.fd);
    fill(self, self->meta.sequence - 1, RING_BYTES);
    while (cJSON_GetNumberValue(json_find(self->message, "consumed_bytes")) != RING_BYTES) {
        MUST(peer_hear(self));
    }
}

void raw_fill_last_window(peer *self, uint64_t sequence)
{
    fill(self, sequence, 2 * RING_BYTES);
}

size_t raw_count_connections(peer *self)
{
    MUST(peer_ask(self, RAW_STATUS, NULL, 0));
    return (size_t)cJSON_GetNumberValue(json_find(self->message, "connections"));
}
