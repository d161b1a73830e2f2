#include "daemon/session/job.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/format/side_file.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/pages.h"
#include "proto/message.h"

static ckptd_code read_files(json_in *in, const cJSON *message, save *made)
{
    const cJSON *array =
        json_find(message, "files") == NULL ? NULL : json_array(in, message, "files");
    const size_t count = (size_t)cJSON_GetArraySize(array);
    made->files = arena_alloc(&made->memory, count * sizeof *made->files);
    if (made->files == NULL) {
        return error_no_memory(in->error);
    }
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, array) {
        ckptd_file *next = &made->files[made->file_count++];
        next->name = arena_strdup(&made->memory, json_text(in, item, "name"));
        next->size_bytes = json_count(in, item, "size");
        if (next->name == NULL) {
            return error_no_memory(in->error);
        }
    }
    TRY(in->code);
    return side_file_check_all(made->files, made->file_count, in->error);
}

static void read_feed(json_in *in, const cJSON *message, save *made)
{
    stream_window *data = &made->data;
    data->ring_bytes = json_count_or(in, message, "ring_bytes", 0);
    if (data->ring_bytes == 0) {
        data->filled_bytes = data->data_bytes = made->table_offset;
        return;
    }
    data->data_bytes = json_count(in, message, "data_bytes");
    if (data->ring_bytes % HUGE_PAGE_BYTES != 0 || data->ring_bytes < MESSAGE_MIN_RING_BYTES ||
        data->ring_bytes > made->table_offset || made->memory_only) {
        json_reject(in, "ring_bytes",
                    "a multiple of 2 MiB from 8 MiB up to table_offset, and not memory_only");
    }
}

static ckptd_code check_slot(save *made, ckptd_error *error)
{
    if (made->slot.fd < 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "no slot's descriptor came with the message");
    }
    TRY(slot_map_check(&made->slot, error));
    uint64_t resident_bytes = made->table_bytes;
    for (size_t i = 0; i < made->file_count; i++) {
        resident_bytes += made->files[i].size_bytes;
    }
    if (!size_fits(made->table_offset, resident_bytes, made->slot.size_bytes) ||
        made->slot.size_bytes == 0) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the slot is too short: it has %" PRIu64 " bytes, and the %" PRIu64
                         " of the table and side files start at %" PRIu64,
                         made->slot.size_bytes, resident_bytes, made->table_offset);
    }
    return CKPTD_OK;
}

static ckptd_code read_save(const cJSON *message, save *made, ckptd_error *error)
{
    TRY(meta_read(message, CKPTD_ERR_PROTOCOL, &made->memory, &made->meta, error));
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    made->codec = message_read_codec(&in, message);
    made->doubts = json_count_or(&in, message, "doubts", 0);
    const uint64_t slot_number = json_count(&in, message, "slot");
    if (slot_number >= MESSAGE_MAX_SLOTS) {
        json_reject(&in, "slot", "0, 1 or 2");
    }
    made->slot_number = (unsigned)slot_number;
    made->table_offset = json_count(&in, message, "table_offset");
    made->table_bytes = json_count(&in, message, "table_bytes");
    made->memory_only = json_flag(&in, message, "memory_only");
    read_feed(&in, message, made);
    TRY(read_files(&in, message, made));
    if (made->meta.ranks > 1 && made->memory_only) {
        json_reject(&in, "memory_only", "false with several ranks");
    }
    made->timeout_ms = json_count_or(&in, message, "timeout_ms", MESSAGE_USUAL_TIMEOUT_MS);
    TRY(in.code);
    return check_slot(made, error);
}

static ckptd_code read_await(const cJSON *message, save *made, ckptd_error *error)
{
    TRY(meta_read(message, CKPTD_ERR_PROTOCOL, &made->memory, &made->meta, error));
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    made->timeout_ms = json_count_or(&in, message, "timeout_ms", MESSAGE_USUAL_TIMEOUT_MS);
    made->released = true;
    if (made->meta.ranks == 1) {
        json_reject(&in, "ranks", "above 1");
    }
    return in.code;
}

static ckptd_code read_removal(const cJSON *message, save *made, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    removal *asked = &made->to_remove;
    made->is_removal = true;
    made->meta.sequence = json_count(&in, message, "sequence");
    made->needs_from = json_count(&in, message, "needs_from");
    asked->lineage = json_count(&in, message, "lineage");
    asked->with_checkpoint = json_flag(&in, message, "with_checkpoint");
    TRY(meta_read_policy(&in, message, &made->memory, &asked->policy));
    if (json_find(message, "label") == NULL) {
        asked->step = (int64_t)json_count(&in, message, "step");
        return in.code;
    }
    asked->label = arena_strdup(&made->memory, json_text(&in, message, "label"));
    TRY(in.code);
    return asked->label == NULL ? error_no_memory(error) : meta_check_label(asked->label, error);
}

static ckptd_code make(const cJSON *message, int slot_fd,
                       ckptd_code (*read)(const cJSON *, save *, ckptd_error *), save **made,
                       ckptd_error *error)
{
    save *fresh = calloc(1, sizeof *fresh);
    if (fresh == NULL) {
        forkguard_close(&slot_fd);
        return error_no_memory(error);
    }
    fresh->slot.fd = slot_fd;
    fresh->received_ms = clock_ms();
    stream_window_init(&fresh->data);
    if (read(message, fresh, error) != CKPTD_OK) {
        job_free(fresh);
        return error_code(error);
    }
    *made = fresh;
    return CKPTD_OK;
}

ckptd_code job_from_message(const cJSON *message, int slot_fd, save **made, ckptd_error *error)
{
    return make(message, slot_fd, read_save, made, error);
}

ckptd_code job_from_await(const cJSON *message, save **made, ckptd_error *error)
{
    return make(message, -1, read_await, made, error);
}

ckptd_code job_from_removal(const cJSON *message, save **made, ckptd_error *error)
{
    return make(message, -1, read_removal, made, error);
}

void job_free(save *old)
{
    stream_window_destroy(&old->data);
    forkguard_close(&old->slot.fd);
    arena_free(&old->memory);
    free(old);
}
