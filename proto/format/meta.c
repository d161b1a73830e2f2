#include "proto/format/meta.h"

#include <inttypes.h>
#include <string.h>

#include "proto/base/text.h"

static ckptd_code check_key(const char *key, const char *kind, ckptd_error *error)
{
    if (key == NULL || key[0] == '\0') {
        return error_set(error, CKPTD_ERR_INVALID, "a %s has no name", kind);
    }
    const size_t length = strnlen(key, CKPTD_MAX_KEY_BYTES + 1);
    if (length > CKPTD_MAX_KEY_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT, "the name of the %s '%.80s...' is over %d bytes",
                         kind, key, CKPTD_MAX_KEY_BYTES);
    }
    bool printable = text_is_utf8(key, length);
    for (size_t i = 0; i < length; i++) {
        printable = printable && (unsigned char)key[i] >= 0x20;
    }
    return printable ? CKPTD_OK
                     : error_set(error, CKPTD_ERR_INVALID,
                                 "the name of the %s '%s' is not printable UTF-8", kind, key);
}

static ckptd_code check_metrics(const ckptd_metric *metrics, size_t count, ckptd_error *error)
{
    if (count > CKPTD_MAX_METRICS) {
        return error_set(error, CKPTD_ERR_LIMIT, "there are %zu metrics, and the limit is %d",
                         count, CKPTD_MAX_METRICS);
    }
    if (count > 0 && metrics == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "metric_count is %zu but metrics is NULL",
                         count);
    }
    for (size_t i = 0; i < count; i++) {
        TRY(check_key(metrics[i].name, "metric", error));
        for (size_t j = 0; j < i; j++) {
            if (strcmp(metrics[i].name, metrics[j].name) == 0) {
                return error_set(error, CKPTD_ERR_INVALID, "two metrics are called '%s'",
                                 metrics[i].name);
            }
        }
    }
    return CKPTD_OK;
}

ckptd_code meta_check(const save_meta *meta, ckptd_error *error)
{
    if (meta->step < 0 || meta->step > CKPTD_MAX_STEP) {
        return error_set(error, CKPTD_ERR_INVALID, "the step is %" PRId64 ", not from 0 to %lld",
                         meta->step, CKPTD_MAX_STEP);
    }
    return check_metrics(meta->metrics, meta->metric_count, error);
}

void meta_write(const save_meta *meta, json_out *out, cJSON *parent)
{
    cJSON *save = json_add_object(out, parent, "save");
    json_add_count(out, save, "step", (uint64_t)meta->step);
    json_add_count(out, save, "epoch", meta->epoch);
    json_add_count(out, save, "sequence", meta->sequence);
    json_add_text(out, save, "writer", meta->writer.text);
    json_add_count(out, save, "lineage", meta->lineage);
    json_add_count(out, save, "time_ms", meta->time_ms);
    json_add_count(out, save, "ranks", meta->ranks);

    cJSON *metrics = json_add_object(out, save, "metrics");
    for (size_t i = 0; i < meta->metric_count; i++) {
        json_add_text(out, metrics, meta->metrics[i].name,
                      text_double(meta->metrics[i].value).text);
    }
    cJSON *retention = json_add_object(out, save, "retention");
    if (meta->retention.keep_last > 0) {
        json_add_count(out, retention, "keep_last", meta->retention.keep_last);
    }
    if (meta->retention.damaged_from > 0) {
        json_add_count(out, retention, "damaged_from", meta->retention.damaged_from);
        json_add_count(out, retention, "damaged_to", meta->retention.damaged_to);
    }
}

static ckptd_code read_metrics(json_in *in, const cJSON *object, arena *memory, save_meta *meta)
{
    ckptd_metric *metrics =
        arena_alloc(memory, (size_t)cJSON_GetArraySize(object) * sizeof *metrics);
    if (metrics == NULL) {
        return error_no_memory(in->error);
    }
    meta->metrics = metrics;
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, object) {
        ckptd_metric *metric = &metrics[meta->metric_count++];
        metric->name = arena_strdup(memory, item->string);
        if (metric->name == NULL) {
            return error_no_memory(in->error);
        }
        if (!cJSON_IsString(item) || !text_parse_double(item->valuestring, &metric->value)) {
            json_reject(in, item->string, "a number in a string");
        }
    }
    return in->code;
}

ckptd_code meta_read(const cJSON *parent, ckptd_code bad_code, arena *memory, save_meta *meta,
                     ckptd_error *error)
{
    json_in in = {bad_code, error, CKPTD_OK};
    const cJSON *save = json_object(&in, parent, "save");
    *meta = (save_meta){0};
    meta->step = (int64_t)json_count(&in, save, "step");
    meta->epoch = json_count(&in, save, "epoch");
    meta->sequence = json_count(&in, save, "sequence");
    meta->lineage = json_count(&in, save, "lineage");
    meta->time_ms = json_count(&in, save, "time_ms");
    if (!token_parse(json_text(&in, save, "writer"), &meta->writer)) {
        json_reject(&in, "writer", "16 hexadecimal digits");
    }
    const uint64_t ranks = json_count(&in, save, "ranks");
    if (ranks < 1 || ranks > META_MAX_RANKS) {
        json_reject(&in, "ranks", "from 1 to 100000");
    }
    meta->ranks = (uint32_t)ranks;
    if (meta->sequence == 0) {
        json_reject(&in, "sequence", "at least 1");
    }
    const cJSON *retention = json_object(&in, save, "retention");
    meta->retention.keep_last = json_count_or(&in, retention, "keep_last", 0);
    meta->retention.damaged_from = json_count_or(&in, retention, "damaged_from", 0);
    meta->retention.damaged_to = json_count_or(&in, retention, "damaged_to", 0);

    TRY(read_metrics(&in, json_object(&in, save, "metrics"), memory, meta));
    if (meta_check(meta, error) != CKPTD_OK) {
        error->code = bad_code;
        return error_code(error);
    }
    return CKPTD_OK;
}
