#include "daemon/save.h"

#include <inttypes.h>
#include <stdlib.h>

#include "proto/base/clock.h"
#include "proto/base/forkguard.h"
#include "proto/wire/message.h"

static ckptd_code read_message(const cJSON *message, save *made, ckptd_error *error)
{
    TRY(meta_read(message, CKPTD_ERR_PROTOCOL, &made->memory, &made->meta, error));
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    made->codec = message_read_codec(&in, message);
    const uint64_t slot_number = json_count(&in, message, "slot");
    if (slot_number >= MESSAGE_MAX_SLOTS) {
        json_reject(&in, "slot", "0, 1 or 2");
    }
    made->slot_number = (unsigned)slot_number;
    made->table_offset = json_count(&in, message, "table_offset");
    made->table_bytes = json_count(&in, message, "table_bytes");
    TRY(in.code);

    if (made->meta.ranks != 1) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "this daemon commits saves of one rank only");
    }
    if (made->slot.fd < 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "no slot's descriptor came with the message");
    }
    TRY(slot_check(&made->slot, error));
    if (!size_fits(made->table_offset, made->table_bytes, made->slot.size_bytes) ||
        made->slot.size_bytes == 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the slot is too short: it has %" PRIu64 " bytes, and the table's %" PRIu64
                         " start at %" PRIu64,
                         made->slot.size_bytes, made->table_bytes, made->table_offset);
    }
    return CKPTD_OK;
}

ckptd_code save_from_message(const cJSON *message, int slot_fd, save **made, ckptd_error *error)
{
    save *fresh = calloc(1, sizeof *fresh);
    if (fresh == NULL) {
        forkguard_close(&slot_fd);
        return error_no_memory(error);
    }
    fresh->slot.fd = slot_fd;
    fresh->received_ms = clock_ms();
    if (read_message(message, fresh, error) != CKPTD_OK) {
        save_free(fresh);
        return error_code(error);
    }
    *made = fresh;
    return CKPTD_OK;
}

void save_free(save *old)
{
    forkguard_close(&old->slot.fd);
    arena_free(&old->memory);
    free(old);
}
