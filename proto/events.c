#include "proto/events.h"

#include <assert.h>
#include <string.h>

static const char *const kind_names[EVENT_KIND_COUNT] = {
    [EVENT_PROGRESS] = "progress",     [EVENT_ROOM] = "room",
    [EVENT_RELEASED] = "released",     [EVENT_DURABLE] = "durable",
    [EVENT_SUPERSEDED] = "superseded", [EVENT_REMOVED] = "removed",
    [EVENT_FAILED] = "failed",         [EVENT_WARNING] = "warning",
    [EVENT_PRUNED] = "pruned",
};

static event_kind kind_from_name(const char *name)
{
    for (event_kind kind = EVENT_UNKNOWN + 1; name != NULL && kind < EVENT_KIND_COUNT; kind++) {
        if (strcmp(name, kind_names[kind]) == 0) {
            return kind;
        }
    }
    return EVENT_UNKNOWN;
}

static bool has_sequence(event_kind kind)
{
    return kind != EVENT_UNKNOWN && kind != EVENT_WARNING && kind != EVENT_PRUNED;
}

bool message_is_event(const cJSON *json)
{
    return json_find(json, "event") != NULL;
}

void event_encode(const event_message *message, buffer *line)
{
    assert(message->kind != EVENT_UNKNOWN && message->kind < EVENT_KIND_COUNT);
    json_out out = json_begin();
    json_add_text(&out, out.root, "event", kind_names[message->kind]);
    if (has_sequence(message->kind)) {
        json_add_count(&out, out.root, "sequence", message->sequence);
    }
    switch (message->kind) {
    case EVENT_PROGRESS:
        json_add_count(&out, out.root, "done_bytes", message->progress.done_bytes);
        json_add_count(&out, out.root, "total_bytes", message->progress.total_bytes);
        break;
    case EVENT_ROOM:
        json_add_count(&out, out.root, "consumed_bytes", message->room.consumed_bytes);
        break;
    case EVENT_DURABLE:
        json_add_count(&out, out.root, "step", (uint64_t)message->durable.step);
        json_add_text(&out, out.root, "checkpoint", message->durable.checkpoint);
        json_add_count(&out, out.root, "raw_bytes", message->durable.raw_bytes);
        json_add_count(&out, out.root, "stored_bytes", message->durable.stored_bytes);
        json_add_count(&out, out.root, "nan_tensors", message->durable.nan_tensors);
        if (message->durable.prunes) {
            json_add_flag(&out, out.root, "prunes", true);
        }
        break;
    case EVENT_FAILED:
        if (message->failed.step >= 0) {
            json_add_count(&out, out.root, "step", (uint64_t)message->failed.step);
        }
        json_add_flag(&out, out.root, "cancelled", message->failed.cancelled);
        message_add_error(&out, out.root, "error", &message->failed.error);
        break;
    case EVENT_WARNING:
        json_add_text(&out, out.root, "message", message->warning.message);
        break;
    default:
        break;
    }
    json_end(&out, line);
}

ckptd_code event_decode(const cJSON *json, event_message *message, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    memset(message, 0, sizeof *message);
    message->kind = kind_from_name(cJSON_GetStringValue(json_find(json, "event")));
    if (has_sequence(message->kind)) {
        message->sequence = json_count(&in, json, "sequence");
    }
    switch (message->kind) {
    case EVENT_PROGRESS:
        message->progress.done_bytes = json_count(&in, json, "done_bytes");
        message->progress.total_bytes = json_count(&in, json, "total_bytes");
        break;
    case EVENT_ROOM:
        message->room.consumed_bytes = json_count(&in, json, "consumed_bytes");
        break;
    case EVENT_DURABLE:
        message->durable.step = (int64_t)json_count(&in, json, "step");
        message->durable.checkpoint = json_text(&in, json, "checkpoint");
        message->durable.raw_bytes = json_count(&in, json, "raw_bytes");
        message->durable.stored_bytes = json_count(&in, json, "stored_bytes");
        message->durable.nan_tensors = json_count(&in, json, "nan_tensors");
        message->durable.prunes = json_flag(&in, json, "prunes");
        break;
    case EVENT_FAILED:
        message->failed.step = message_read_step(&in, json);
        message->failed.cancelled = json_flag(&in, json, "cancelled");
        message_read_error_field(&in, json, &message->failed.error);
        if (message->failed.error.code == CKPTD_OK) {
            json_reject(&in, "code", "that of an error");
        }
        break;
    case EVENT_WARNING:
        message->warning.message = json_text(&in, json, "message");
        break;
    default:
        break;
    }
    return in.code;
}

json_out watch_event_build(const watch_event_head *head)
{
    json_out out = json_begin();
    json_add_text(&out, out.root, "event", head->name);
    json_add_count(&out, out.root, "time_ms", head->time_ms);
    if (head->path != NULL) {
        json_add_text(&out, out.root, "path", head->path);
        json_add_count(&out, out.root, "rank", head->rank);
        json_add_count(&out, out.root, "epoch", head->epoch);
    }
    return out;
}
