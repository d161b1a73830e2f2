#include "proto/replies.h"

#include <string.h>

static bool repeats_sequence(request_op op)
{
    return op == REQUEST_SAVE || op == REQUEST_FILE || op == REQUEST_COMMIT ||
           op == REQUEST_AWAIT || op == REQUEST_REMOVE;
}

static void encode_identity(const daemon_identity *daemon, json_out *out)
{
    json_add_text(out, out->root, "version", daemon->version);
    json_add_count(out, out->root, "protocol", daemon->protocol);
    json_add_count(out, out->root, "pid", daemon->pid);
    json_add_text(out, out->root, "kind", daemon->kind);
}

static void decode_identity(json_in *in, const cJSON *json, daemon_identity *daemon)
{
    daemon->pid = json_count(in, json, "pid");
    daemon->kind = json_text(in, json, "kind");
    daemon->version = json_text(in, json, "version");
    daemon->protocol = json_count(in, json, "protocol");
}

static void encode_open(const open_reply *answer, json_out *out)
{
    encode_identity(&answer->daemon, out);
    json_add_flag(out, out->root, "takes_reports", true);
    if (answer->has_slot) {
        cJSON *slot = json_add_object(out, out->root, "slot");
        json_add_count(out, slot, "step", (uint64_t)answer->step);
        json_add_count(out, slot, "table_offset", answer->table_offset);
        json_add_count(out, slot, "table_bytes", answer->table_bytes);
    }
}

static void decode_open(json_in *in, const cJSON *json, open_reply *answer)
{
    decode_identity(in, json, &answer->daemon);
    const cJSON *slot = json_find(json, "slot");
    answer->has_slot = slot != NULL;
    if (answer->has_slot) {
        answer->step = (int64_t)json_count(in, slot, "step");
        answer->table_offset = json_count(in, slot, "table_offset");
        answer->table_bytes = json_count(in, slot, "table_bytes");
    }
}

static void encode_drain(const drain_reply *answer, json_out *out)
{
    cJSON *list = json_add_array(out, out->root, "failed");
    for (size_t i = 0; i < answer->failed_count; i++) {
        const drain_failure *failure = &answer->failed[i];
        cJSON *item = json_add_object(out, list, NULL);
        json_add_text(out, item, "path", failure->path);
        json_add_count(out, item, "rank", failure->rank);
        json_add_count(out, item, "step", (uint64_t)failure->step);
        message_add_error(out, item, "error", &failure->error);
    }
    json_add_count(out, out->root, "saves_durable", answer->saves_durable);
    json_add_count(out, out->root, "saves_failed", answer->saves_failed);
    json_add_flag(out, out->root, "stopping", answer->stopping);
}

static ckptd_code decode_drain(json_in *in, const cJSON *json, arena *memory, drain_reply *answer)
{
    const cJSON *list = json_array(in, json, "failed");
    const int count = cJSON_GetArraySize(list);
    if (memory == NULL) {
        json_reject(in, "op", "that of a request that was sent");
    } else if (count > MESSAGE_MAX_DRAIN_FAILURES) {
        json_reject(in, "failed", "at most 64 saves");
    }
    TRY(in->code);
    drain_failure *failed = arena_alloc(memory, (size_t)count * sizeof *failed);
    if (failed == NULL) {
        return error_no_memory(in->error);
    }
    answer->failed = failed;
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, list) {
        drain_failure *next = &failed[answer->failed_count++];
        next->path = json_text(in, item, "path");
        next->rank = (uint32_t)json_count(in, item, "rank");
        next->step = (int64_t)json_count(in, item, "step");
        message_read_error_field(in, item, &next->error);
    }
    answer->saves_durable = json_count(in, json, "saves_durable");
    answer->saves_failed = json_count(in, json, "saves_failed");
    answer->stopping = json_flag(in, json, "stopping");
    return in->code;
}

static void encode_success(const reply_message *message, json_out *out)
{
    switch (message->op) {
    case REQUEST_OPEN:
        encode_open(&message->open, out);
        break;
    case REQUEST_RESERVE:
        json_add_count(out, out->root, "slot_bytes", message->reserve.slot_bytes);
        json_add_count(out, out->root, "slots", message->reserve.slots);
        break;
    case REQUEST_STATUS:
        encode_identity(&message->status.daemon, out);
        break;
    case REQUEST_METRICS:
        json_add_text(out, out->root, "text", message->metrics.text);
        break;
    case REQUEST_WATCH:
        encode_identity(&message->watch.daemon, out);
        json_add_flag(out, out->root, "draining", message->watch.draining);
        break;
    case REQUEST_DRAIN:
        encode_drain(&message->drain, out);
        break;
    default:
        break;
    }
}

static ckptd_code decode_success(json_in *in, const cJSON *json, arena *memory,
                                 reply_message *message)
{
    switch (message->op) {
    case REQUEST_OPEN:
        decode_open(in, json, &message->open);
        break;
    case REQUEST_RESERVE:
        message->reserve.slot_bytes = json_count(in, json, "slot_bytes");
        message->reserve.slots = json_count(in, json, "slots");
        break;
    case REQUEST_STATUS:
        decode_identity(in, json, &message->status.daemon);
        break;
    case REQUEST_METRICS:
        message->metrics.text = json_text(in, json, "text");
        break;
    case REQUEST_WATCH:
        decode_identity(in, json, &message->watch.daemon);
        message->watch.draining = json_flag(in, json, "draining");
        break;
    case REQUEST_DRAIN:
        return decode_drain(in, json, memory, &message->drain);
    default:
        break;
    }
    return in->code;
}

json_out reply_build(const reply_message *message)
{
    const bool ok = message->error.code == CKPTD_OK;
    json_out out = json_begin();
    json_add_flag(&out, out.root, "ok", ok);
    if (message->op != REQUEST_NONE) {
        json_add_text(&out, out.root, "op", request_op_name(message->op));
    }
    if (!message->unread && repeats_sequence(message->op)) {
        json_add_count(&out, out.root, "sequence", message->sequence);
    }
    if (!message->unread && message->op == REQUEST_RESERVE) {
        json_add_flag(&out, out.root, "held", message->reserve.held);
    }
    if (ok) {
        encode_success(message, &out);
        return out;
    }
    if (message->op == REQUEST_OPEN && message->open.limited) {
        json_add_flag(&out, out.root, "limited", true);
        json_add_flag(&out, out.root, "draining", message->open.draining);
    }
    message_add_error(&out, out.root, "error", &message->error);
    return out;
}

void reply_encode(const reply_message *message, buffer *line)
{
    json_out out = reply_build(message);
    json_end(&out, line);
}

ckptd_code reply_decode(const cJSON *json, arena *memory, reply_message *message,
                        ckptd_error *error)
{
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    memset(message, 0, sizeof *message);
    const char *name = cJSON_GetStringValue(json_find(json, "op"));
    if (name != NULL) {
        message->op = request_op_from_name(name);
    }
    if (repeats_sequence(message->op)) {
        message->unread = json_find(json, "sequence") == NULL;
        message->sequence = json_count_or(&in, json, "sequence", 0);
    }
    if (message->op == REQUEST_RESERVE) {
        message->unread = json_find(json, "held") == NULL;
        message->reserve.held = json_flag(&in, json, "held");
    }
    message->error.code = message_read_error(json, &message->error);
    if (message->error.code == CKPTD_OK) {
        return decode_success(&in, json, memory, message);
    }
    if (message->op == REQUEST_OPEN) {
        message->open.limited = json_flag(&in, json, "limited");
        message->open.draining = json_flag(&in, json, "draining");
    }
    return in.code;
}
