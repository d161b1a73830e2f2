#include "proto/requests.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "common/format/side_file.h"
#include "common/format/stock_file.h"
#include "common/util/pages.h"

/* No machine has this much, and sums of it cannot overflow. */
#define MAX_SLOT_BYTES (UINT64_C(1) << 46)

static const char *const op_names[REQUEST_OP_COUNT] = {
    [REQUEST_OPEN] = "open",     [REQUEST_RESERVE] = "reserve", [REQUEST_SAVE] = "save",
    [REQUEST_AWAIT] = "await",   [REQUEST_FILL] = "fill",       [REQUEST_FLUSH] = "flush",
    [REQUEST_REMOVE] = "remove", [REQUEST_REPORT] = "report",   [REQUEST_CLOSE] = "close",
    [REQUEST_STATUS] = "status", [REQUEST_METRICS] = "metrics", [REQUEST_WATCH] = "watch",
    [REQUEST_DRAIN] = "drain",   [REQUEST_FILE] = "file",       [REQUEST_COMMIT] = "commit",
};

const char *request_op_name(request_op op)
{
    assert(op != REQUEST_NONE && op < REQUEST_OP_COUNT);
    return op_names[op];
}

request_op request_op_from_name(const char *name)
{
    for (request_op op = REQUEST_NONE + 1; op < REQUEST_OP_COUNT; op++) {
        if (strcmp(name, op_names[op]) == 0) {
            return op;
        }
    }
    return REQUEST_NONE;
}

size_t request_fd_count(request_op op)
{
    static const size_t counts[REQUEST_OP_COUNT] = {
        [REQUEST_OPEN] = 2, [REQUEST_SAVE] = 1, [REQUEST_FILE] = 3};
    return counts[op];
}

static const char *text_or(json_in *in, const cJSON *json, const char *key, const char *absent)
{
    return json_find(json, key) == NULL ? absent : json_text(in, json, key);
}

static void encode_open(const open_request *asked, json_out *out)
{
    json_add_count(out, out->root, "protocol", PROTOCOL_VERSION);
    json_add_text(out, out->root, "path", asked->path);
    json_add_text(out, out->root, "directory", asked->directory);
    json_add_count(out, out->root, "epoch", asked->epoch);
    json_add_text(out, out->root, "writer", asked->writer.text);
    json_add_count(out, out->root, "rank", asked->rank);
    json_add_count(out, out->root, "ranks", asked->ranks);
    json_add_count(out, out->root, "steps_below", asked->steps_below);
    json_add_flag(out, out->root, "takes_slot", asked->takes_slot);
    if (asked->makes_epoch) {
        json_add_flag(out, out->root, "makes_epoch", true);
    }
    if (asked->only_files) {
        json_add_flag(out, out->root, "only_files", true);
    }
    if (asked->has_limits) {
        rlimit_write(&asked->limits, out, json_add_object(out, out->root, "limits"));
    }
}

static ckptd_code decode_open(json_in *in, const cJSON *json, open_request *asked)
{
    const uint64_t protocol = json_count(in, json, "protocol");
    TRY(in->code);
    if (protocol != PROTOCOL_VERSION) {
        return error_set(in->error, CKPTD_ERR_UNSUPPORTED,
                         "the client speaks protocol %" PRIu64
                         ", and this daemon (ckptd " CKPTD_VERSION ") speaks %d%s",
                         protocol, PROTOCOL_VERSION,
                         protocol < PROTOCOL_VERSION
                             ? "; upgrade the job's ckptd and restart the job, or set CKPTD_SOCKET "
                               "to another path, where it starts a daemon of its own"
                             : "");
    }
    asked->path = json_text(in, json, "path");
    asked->directory = text_or(in, json, "directory", "");
    asked->takes_slot = json_flag(in, json, "takes_slot");
    asked->makes_epoch = json_flag(in, json, "makes_epoch");
    asked->only_files = json_flag(in, json, "only_files");
    asked->epoch = json_count(in, json, "epoch");
    if (!token_parse(json_text(in, json, "writer"), &asked->writer)) {
        json_reject(in, "writer", "16 hexadecimal digits");
    }
    const uint64_t rank = json_count_or(in, json, "rank", 0);
    const uint64_t ranks = json_count_or(in, json, "ranks", 1);
    if (rank >= ranks || ranks > CKPTD_MAX_RANKS) {
        json_reject(in, "rank", "below \"ranks\", which is at most 100000");
    }
    asked->rank = (uint32_t)rank;
    asked->ranks = (uint32_t)ranks;
    asked->steps_below = json_count_or(in, json, "steps_below", 0);
    asked->has_limits = json_find(json, "limits") != NULL;
    if (asked->has_limits) {
        asked->limits = rlimit_read(in, json_object(in, json, "limits"));
    }
    return in->code;
}

static void encode_reserve(const reserve_request *asked, json_out *out)
{
    json_add_count(out, out->root, "slot_bytes", asked->slot_bytes);
    json_add_count(out, out->root, "slots", asked->slots);
    json_add_flag(out, out->root, "held", asked->held);
    if (!asked->held) {
        json_add_count(out, out->root, "resident_bytes", asked->resident_bytes);
        json_add_count(out, out->root, "room_bytes", asked->room_bytes);
    }
}

static ckptd_code decode_reserve(json_in *in, const cJSON *json, reserve_request *asked)
{
    asked->slot_bytes = json_count(in, json, "slot_bytes");
    asked->slots = json_count(in, json, "slots");
    asked->room_bytes = json_count_or(in, json, "room_bytes", COUNT_LIMIT);
    asked->resident_bytes = json_count_or(in, json, "resident_bytes", 0);
    asked->held = json_flag(in, json, "held");
    if (asked->slots < 1 || asked->slots > MESSAGE_MAX_SLOTS) {
        json_reject(in, "slots", "1, 2 or 3");
    }
    if (asked->slot_bytes > MAX_SLOT_BYTES) {
        json_reject(in, "slot_bytes", "at most 64 TiB");
    }
    return in->code;
}

/* Even a "save" object that is wrong leaves its sequence and step, to name it in the refusal. */
static ckptd_code decode_meta(json_in *in, const cJSON *json, arena *memory, save_meta *meta)
{
    const cJSON *object = json_object(in, json, "save");
    const uint64_t sequence = json_count(in, object, "sequence");
    if (in->code == CKPTD_OK) {
        in->code = meta_read(json, in->bad_code, memory, meta, in->error);
    }
    if (in->code != CKPTD_OK) {
        ckptd_error ignored;
        json_in step_in = {in->bad_code, &ignored, CKPTD_OK};
        const int64_t step = (int64_t)json_count(&step_in, object, "step");
        *meta = (save_meta){.sequence = sequence, .step = step_in.code == CKPTD_OK ? step : -1};
    }
    return in->code;
}

static void encode_save(const save_request *asked, json_out *out)
{
    meta_write(&asked->meta, out, out->root);
    json_add_text(out, out->root, "codec", message_codec_name(asked->codec));
    json_add_count(out, out->root, "slot", asked->slot);
    json_add_count(out, out->root, "table_offset", asked->table_offset);
    json_add_count(out, out->root, "table_bytes", asked->table_bytes);
    json_add_count(out, out->root, "busy_waits", asked->busy_waits);
    json_add_flag(out, out->root, "memory_only", asked->memory_only);
    if (asked->ring_bytes > 0) {
        json_add_count(out, out->root, "ring_bytes", asked->ring_bytes);
        json_add_count(out, out->root, "data_bytes", asked->data_bytes);
    }
    cJSON *files = json_add_array(out, out->root, "files");
    for (size_t i = 0; i < asked->file_count; i++) {
        cJSON *item = json_add_object(out, files, NULL);
        json_add_text(out, item, "name", asked->files[i].name);
        json_add_count(out, item, "size", asked->files[i].size_bytes);
    }
    json_add_count(out, out->root, "timeout_ms", asked->timeout_ms);
}

static ckptd_code decode_files(json_in *in, const cJSON *json, arena *memory, save_request *asked)
{
    const cJSON *array = json_find(json, "files") == NULL ? NULL : json_array(in, json, "files");
    ckptd_file *files = arena_alloc(memory, (size_t)cJSON_GetArraySize(array) * sizeof *files);
    if (files == NULL) {
        return error_no_memory(in->error);
    }
    asked->files = files;
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, array) {
        ckptd_file *next = &files[asked->file_count++];
        *next = (ckptd_file){.name = arena_strdup(memory, json_text(in, item, "name"))};
        next->size_bytes = json_count(in, item, "size");
        if (next->name == NULL) {
            return error_no_memory(in->error);
        }
    }
    TRY(in->code);
    return side_file_check_all(files, asked->file_count, in->error);
}

static ckptd_code decode_save(json_in *in, const cJSON *json, arena *memory, save_request *asked)
{
    TRY(decode_meta(in, json, memory, &asked->meta));
    asked->busy_waits = json_count_or(in, json, "busy_waits", 0);
    asked->codec = message_read_codec(in, json);
    const uint64_t slot = json_count(in, json, "slot");
    if (slot >= MESSAGE_MAX_SLOTS) {
        json_reject(in, "slot", "0, 1 or 2");
    }
    asked->slot = (unsigned)slot;
    asked->table_offset = json_count(in, json, "table_offset");
    asked->table_bytes = json_count(in, json, "table_bytes");
    asked->memory_only = json_flag(in, json, "memory_only");
    asked->ring_bytes = json_count_or(in, json, "ring_bytes", 0);
    if (asked->ring_bytes > 0) {
        asked->data_bytes = json_count(in, json, "data_bytes");
        if (asked->ring_bytes % HUGE_PAGE_BYTES != 0 ||
            asked->ring_bytes < MESSAGE_MIN_RING_BYTES || asked->ring_bytes > asked->table_offset ||
            asked->memory_only) {
            json_reject(in, "ring_bytes",
                        "a multiple of 2 MiB from 8 MiB up to table_offset, and not memory_only");
        }
    }
    TRY(decode_files(in, json, memory, asked));
    if (asked->meta.ranks > 1 && asked->memory_only) {
        json_reject(in, "memory_only", "false with several ranks");
    }
    asked->timeout_ms = json_count_or(in, json, "timeout_ms", MESSAGE_USUAL_TIMEOUT_MS);
    return in->code;
}

static void add_if_given(json_out *out, const char *key, const char *text)
{
    if (text != NULL) {
        json_add_text(out, out->root, key, text);
    }
}

/* *text stays NULL if the field is absent. */
static ckptd_code keep_text(json_in *in, const cJSON *json, const char *key, arena *memory,
                            const char **text)
{
    if (json_find(json, key) != NULL &&
        (*text = arena_strdup(memory, json_text(in, json, key))) == NULL) {
        return error_no_memory(in->error);
    }
    return in->code;
}

static void encode_file(const save_request *asked, json_out *out)
{
    const file_request *target = &asked->file;
    encode_save(asked, out);
    json_add_text(out, out->root, "format", stock_file_format_name(target->format));
    json_add_text(out, out->root, "path", target->path);
    add_if_given(out, "shown", target->shown);
    add_if_given(out, "second_name", target->second_name);
    add_if_given(out, "key", target->key);
    json_add_count(out, out->root, "number", target->number);
    json_add_count(out, out->root, "mode", target->mode);
}

static bool is_name(const char *name)
{
    return name != NULL && store_key_is_path(name) && strchr(name, '/') == NULL;
}

static ckptd_code decode_file(json_in *in, const cJSON *json, arena *memory, save_request *asked)
{
    file_request *target = &asked->file;
    TRY(decode_save(in, json, memory, asked));
    target->format = stock_file_read_format(in, json);
    target->number = json_count_or(in, json, "number", 0);
    target->mode = json_count_or(in, json, "mode", 0600) & 0666;
    TRY(keep_text(in, json, "path", memory, &target->path));
    TRY(keep_text(in, json, "shown", memory, &target->shown));
    TRY(keep_text(in, json, "second_name", memory, &target->second_name));
    TRY(keep_text(in, json, "key", memory, &target->key));
    if (target->format == CKPTD_NO_FORMAT || target->path == NULL || asked->memory_only ||
        asked->file_count > 1) {
        json_reject(in, "format", "given with a path, at most one side file and no memory_only");
        return in->code;
    }
    if (asked->meta.is_capture) {
        TRY(stock_file_check_path(target->path, in->error));
        return target->key != NULL ? stock_file_check_key(target->key, in->error) : CKPTD_OK;
    }
    if (!is_name(target->path) || target->shown == NULL ||
        (target->second_name != NULL && !is_name(target->second_name))) {
        json_reject(in, "path", "a plain name, as \"second_name\" is, and come with \"shown\"");
    }
    return in->code;
}

static void encode_commit(const save_request *asked, json_out *out)
{
    meta_write(&asked->meta, out, out->root);
    json_add_count(out, out->root, "timeout_ms", asked->timeout_ms);
    json_add_count(out, out->root, "file_count", asked->commit.file_count);
    add_if_given(out, "give_up", asked->commit.give_up);
}

static ckptd_code decode_commit(json_in *in, const cJSON *json, arena *memory, save_request *asked)
{
    TRY(decode_meta(in, json, memory, &asked->meta));
    asked->timeout_ms = json_count_or(in, json, "timeout_ms", MESSAGE_USUAL_TIMEOUT_MS);
    asked->commit.file_count = json_count(in, json, "file_count");
    if (!asked->meta.is_capture) {
        json_reject(in, "save", "a capture");
    }
    return keep_text(in, json, "give_up", memory, &asked->commit.give_up);
}

static void encode_await(const await_request *asked, json_out *out)
{
    meta_write(&asked->meta, out, out->root);
    json_add_count(out, out->root, "timeout_ms", asked->timeout_ms);
}

static ckptd_code decode_await(json_in *in, const cJSON *json, arena *memory, await_request *asked)
{
    TRY(decode_meta(in, json, memory, &asked->meta));
    asked->timeout_ms = json_count_or(in, json, "timeout_ms", MESSAGE_USUAL_TIMEOUT_MS);
    if (asked->meta.ranks == 1) {
        json_reject(in, "ranks", "above 1");
    }
    return in->code;
}

static void encode_fill(const fill_request *asked, json_out *out)
{
    json_add_count(out, out->root, "sequence", asked->sequence);
    json_add_count(out, out->root, "filled_bytes", asked->filled_bytes);
    json_add_flag(out, out->root, "give_up", asked->give_up);
    if (asked->give_up) {
        json_add_text(out, out->root, "reason", asked->reason);
    }
}

static ckptd_code decode_fill(json_in *in, const cJSON *json, fill_request *asked)
{
    asked->sequence = json_count(in, json, "sequence");
    asked->filled_bytes = json_count(in, json, "filled_bytes");
    asked->give_up = json_flag(in, json, "give_up");
    asked->reason = text_or(in, json, "reason", "no reason was given");
    return in->code;
}

static void encode_remove(const remove_request *asked, json_out *out)
{
    json_add_count(out, out->root, "sequence", asked->sequence);
    json_add_count(out, out->root, "needs_from", asked->needs_from);
    json_add_count(out, out->root, "lineage", asked->lineage);
    meta_write_policy(&asked->retention, out, out->root);
    if (asked->label != NULL) {
        json_add_text(out, out->root, "label", asked->label);
        json_add_flag(out, out->root, "with_checkpoint", asked->with_checkpoint);
        if (asked->displaced) {
            json_add_flag(out, out->root, "displaced", true);
        }
        if (asked->releases) {
            json_add_flag(out, out->root, "releases", true);
        }
    } else {
        json_add_count(out, out->root, "step", (uint64_t)asked->step);
    }
}

static ckptd_code decode_remove(json_in *in, const cJSON *json, arena *memory,
                                remove_request *asked)
{
    asked->sequence = json_count(in, json, "sequence");
    asked->needs_from = json_count(in, json, "needs_from");
    asked->lineage = json_count(in, json, "lineage");
    asked->with_checkpoint = json_flag(in, json, "with_checkpoint");
    asked->displaced = json_flag(in, json, "displaced");
    asked->releases = json_flag(in, json, "releases") && json_find(json, "label") != NULL;
    TRY(meta_read_policy(in, json, memory, &asked->retention));
    if (json_find(json, "label") == NULL) {
        asked->step = (int64_t)json_count(in, json, "step");
        return in->code;
    }
    asked->label = arena_strdup(memory, json_text(in, json, "label"));
    TRY(in->code);
    if (asked->label == NULL) {
        return error_no_memory(in->error);
    }
    return meta_check_label(asked->label, in->error);
}

static void encode_report(const report_request *told, json_out *out)
{
    json_add_count(out, out->root, "busy_waits", told->busy_waits);
    json_add_count(out, out->root, "saves_skipped", told->saves_skipped);
    cJSON *stalls = json_add_array(out, out->root, "stalls_us");
    for (size_t i = 0; i < told->stall_count; i++) {
        json_add_count(out, stalls, NULL, told->stalls_us[i]);
    }
    if (told->accepted_sequence != 0) {
        cJSON *accepted = json_add_object(out, out->root, "accepted");
        json_add_count(out, accepted, "sequence", told->accepted_sequence);
        json_add_count(out, accepted, "step", (uint64_t)told->accepted_step);
    }
    if (told->failure_count > 0) {
        cJSON *failures = json_add_object(out, out->root, "failures");
        json_add_count(out, failures, "count", told->failure_count);
        json_add_count(out, failures, "sequence", told->failed_sequence);
        if (told->failed_step >= 0) {
            json_add_count(out, failures, "step", (uint64_t)told->failed_step);
        }
        message_add_error(out, failures, "error", &told->failure);
    }
}

static ckptd_code decode_report(json_in *in, const cJSON *json, arena *memory, report_request *told)
{
    told->busy_waits = json_count_or(in, json, "busy_waits", 0);
    told->saves_skipped = json_count_or(in, json, "saves_skipped", 0);
    const cJSON *stalls = json_array(in, json, "stalls_us");
    uint64_t *values = arena_alloc(memory, (size_t)cJSON_GetArraySize(stalls) * sizeof *values);
    if (values == NULL) {
        return error_no_memory(in->error);
    }
    told->stalls_us = values;
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, stalls) {
        values[told->stall_count++] = json_as_count(in, item, "stalls_us");
    }
    const cJSON *accepted = json_find(json, "accepted");
    if (accepted != NULL) {
        told->accepted_sequence = json_count(in, accepted, "sequence");
        told->accepted_step = (int64_t)json_count(in, accepted, "step");
    }
    const cJSON *failures = json_find(json, "failures");
    if (failures != NULL) {
        told->failure_count = json_count(in, failures, "count");
        told->failed_sequence = json_count(in, failures, "sequence");
        told->failed_step = message_read_step(in, failures);
        message_read_error_field(in, failures, &told->failure);
        if (told->failure_count == 0 || told->failure.code == CKPTD_OK) {
            json_reject(in, "failures", "one or more, with an error");
        }
    }
    return in->code;
}

void request_encode(const request_message *message, buffer *line)
{
    json_out out = message_request(request_op_name(message->op));
    switch (message->op) {
    case REQUEST_OPEN:
        encode_open(&message->open, &out);
        break;
    case REQUEST_RESERVE:
        encode_reserve(&message->reserve, &out);
        break;
    case REQUEST_SAVE:
        encode_save(&message->save, &out);
        break;
    case REQUEST_FILE:
        encode_file(&message->save, &out);
        break;
    case REQUEST_COMMIT:
        encode_commit(&message->save, &out);
        break;
    case REQUEST_AWAIT:
        encode_await(&message->await, &out);
        break;
    case REQUEST_FILL:
        encode_fill(&message->fill, &out);
        break;
    case REQUEST_REMOVE:
        encode_remove(&message->remove, &out);
        break;
    case REQUEST_REPORT:
        encode_report(&message->report, &out);
        break;
    case REQUEST_CLOSE:
        json_add_flag(&out, out.root, "crashed", message->close.crashed);
        break;
    case REQUEST_STATUS:
        if (message->status.history) {
            json_add_flag(&out, out.root, "history", true);
        }
        break;
    case REQUEST_DRAIN:
        if (message->drain.stop) {
            json_add_flag(&out, out.root, "stop", true);
        }
        break;
    default:
        break;
    }
    json_end(&out, line);
}

ckptd_code request_decode_op(const cJSON *json, request_op *op, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    const char *name = json_text(&in, json, "op");
    *op = request_op_from_name(name);
    TRY(in.code);
    if (*op == REQUEST_NONE) {
        return error_set(
            error, CKPTD_ERR_UNSUPPORTED,
            "there is no op \"%.64s\"; try \"status\", \"metrics\", \"watch\" or \"drain\"", name);
    }
    return CKPTD_OK;
}

ckptd_code request_decode(const cJSON *json, request_op op, arena *memory, request_message *message,
                          ckptd_error *error)
{
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    memset(message, 0, sizeof *message);
    message->op = op;
    switch (op) {
    case REQUEST_OPEN:
        return decode_open(&in, json, &message->open);
    case REQUEST_RESERVE:
        return decode_reserve(&in, json, &message->reserve);
    case REQUEST_SAVE:
        TRY(decode_save(&in, json, memory, &message->save));
        if (message->save.meta.is_capture) {
            json_reject(&in, "save", "no capture");
        }
        return in.code;
    case REQUEST_FILE:
        return decode_file(&in, json, memory, &message->save);
    case REQUEST_COMMIT:
        return decode_commit(&in, json, memory, &message->save);
    case REQUEST_AWAIT:
        return decode_await(&in, json, memory, &message->await);
    case REQUEST_FILL:
        return decode_fill(&in, json, &message->fill);
    case REQUEST_REMOVE:
        return decode_remove(&in, json, memory, &message->remove);
    case REQUEST_REPORT:
        return decode_report(&in, json, memory, &message->report);
    case REQUEST_CLOSE:
        message->close.crashed = json_flag(&in, json, "crashed");
        return in.code;
    case REQUEST_STATUS:
        message->status.history = json_flag(&in, json, "history");
        return in.code;
    case REQUEST_DRAIN:
        message->drain.stop = json_flag(&in, json, "stop");
        return in.code;
    default:
        return CKPTD_OK;
    }
}
