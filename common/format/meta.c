#include "common/format/meta.h"

#include <inttypes.h>
#include <string.h>

#include "common/format/names.h"
#include "common/util/size.h"
#include "common/util/text.h"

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
    if (!printable) {
        return error_set(error, CKPTD_ERR_INVALID, "the name of the %s '%s' is not printable UTF-8",
                         kind, key);
    }
    return CKPTD_OK;
}

ckptd_code meta_check_file_name(const char *name, const char *kind, ckptd_error *error)
{
    TRY(check_key(name, kind, error));
    if (name[0] == '.' || strchr(name, '/') != NULL) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "the name of the %s '%s' holds a \"/\" or starts with a \".\"", kind,
                         name);
    }
    return CKPTD_OK;
}

static ckptd_code check_name_in_run(const char *name, const char *kind, ckptd_error *error)
{
    TRY(meta_check_file_name(name, kind, error));
    uint64_t commit = 0;
    int64_t step = 0;
    if (name_parse_checkpoint(name, &commit, &step)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "the %s '%s' looks like a checkpoint's default name", kind, name);
    }
    return CKPTD_OK;
}

ckptd_code meta_check_label(const char *name, ckptd_error *error)
{
    return check_name_in_run(name, "label", error);
}

bool meta_has_name(const save_meta *meta, const char *name)
{
    bool found = (meta->name != NULL && strcmp(meta->name, name) == 0) ||
                 (meta->second_name != NULL && strcmp(meta->second_name, name) == 0);
    for (size_t i = 0; !found && i < meta->label_count; i++) {
        found = strcmp(meta->labels[i], name) == 0;
    }
    return found;
}

static ckptd_code check_folder_name(const char *name, const save_meta *others, ckptd_error *error)
{
    if (name == NULL) {
        return CKPTD_OK;
    }
    TRY(check_name_in_run(name, "folder", error));
    if (strcmp(name, "lost+found") == 0) {
        return error_set(error, CKPTD_ERR_INVALID, "the name '%s' is the filesystem's", name);
    }
    if (meta_has_name(others, name)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "'%s' is the folder's name, so it cannot be a label or a second name too",
                         name);
    }
    return CKPTD_OK;
}

static ckptd_code check_names(const save_meta *meta, ckptd_error *error)
{
    TRY(meta_check_count(meta->labels, meta->label_count, CKPTD_MAX_LABELS, "labels", error));
    for (size_t i = 0; i < meta->label_count; i++) {
        TRY(meta_check_label(meta->labels[i], error));
    }
    save_meta others = {.labels = meta->labels, .label_count = meta->label_count};
    TRY(check_folder_name(meta->second_name, &others, error));
    others.second_name = meta->second_name;
    return check_folder_name(meta->name, &others, error);
}

bool meta_was_passed_over(const retention_policy *policy, const save_meta *meta, uint64_t commit)
{
    const bool is_older =
        meta->epoch < policy->damaged_epoch ||
        (meta->epoch == policy->damaged_epoch && meta->sequence <= policy->damaged_sequence);
    return is_older && commit >= policy->damaged_from && commit <= policy->damaged_to;
}

ckptd_code meta_check_count(const void *items, size_t count, size_t limit, const char *kinds,
                            ckptd_error *error)
{
    if (count > limit) {
        return error_set(error, CKPTD_ERR_LIMIT, "there are %zu %s, and the limit is %zu", count,
                         kinds, limit);
    }
    if (count != 0 && items == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "the %zu %s are NULL", count, kinds);
    }
    return CKPTD_OK;
}

ckptd_code meta_check_policy(const retention_policy *policy, ckptd_error *error)
{
    const struct {
        const char *name;
        uint64_t value;
    } counts[] = {{"keep_last", policy->keep_last},
                  {"keep_every", policy->keep_every},
                  {"keep_best", policy->keep_best}};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        if (counts[i].value >= COUNT_LIMIT) {
            return error_set(error, CKPTD_ERR_INVALID, "%s is %" PRId64 ": use 0 to leave it out",
                             counts[i].name, (int64_t)counts[i].value);
        }
    }
    if (policy->keep_best == 0 && policy->best_metric != NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "best_metric is given, but keep_best is 0");
    }
    if (policy->keep_best == 0) {
        return CKPTD_OK;
    }
    return check_key(policy->best_metric, "metric for keep_best", error);
}

const ckptd_metric *meta_find_metric(const ckptd_metric *metrics, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(metrics[i].name, name) == 0) {
            return &metrics[i];
        }
    }
    return NULL;
}

static ckptd_code check_metrics(const ckptd_metric *metrics, size_t count, ckptd_error *error)
{
    TRY(meta_check_count(metrics, count, CKPTD_MAX_METRICS, "metrics", error));
    for (size_t i = 0; i < count; i++) {
        TRY(check_key(metrics[i].name, "metric", error));
        if (meta_find_metric(metrics, i, metrics[i].name) != NULL) {
            return error_set(error, CKPTD_ERR_INVALID, "two metrics are called '%s'",
                             metrics[i].name);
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
    TRY(check_names(meta, error));
    TRY(meta_check_policy(&meta->retention, error));
    return check_metrics(meta->metrics, meta->metric_count, error);
}

short_name meta_folder_name(const save_meta *meta)
{
    if (meta->ranks == 1 && !meta->is_capture) {
        return name_number(meta->sequence);
    }
    return name_rendezvous(meta->step, meta->repeat);
}

bool meta_is_same_save(const save_meta *a, const save_meta *b)
{
    return a->epoch == b->epoch && strcmp(a->writer.text, b->writer.text) == 0 &&
           a->ranks == b->ranks && a->step == b->step &&
           strcmp(meta_folder_name(a).text, meta_folder_name(b).text) == 0;
}

static void add_if_set(json_out *out, cJSON *parent, const char *key, uint64_t value)
{
    if (value > 0) {
        json_add_count(out, parent, key, value);
    }
}

void meta_write_policy(const retention_policy *policy, json_out *out, cJSON *parent)
{
    cJSON *object = json_add_object(out, parent, "retention");
    add_if_set(out, object, "keep_last", policy->keep_last);
    add_if_set(out, object, "keep_every", policy->keep_every);
    add_if_set(out, object, "keep_best", policy->keep_best);
    if (policy->keep_best > 0) {
        json_add_text(out, object, "best_metric", policy->best_metric);
        json_add_flag(out, object, "best_is_max", policy->best_is_max);
    }
    add_if_set(out, object, "damaged_from", policy->damaged_from);
    add_if_set(out, object, "damaged_to", policy->damaged_to);
    add_if_set(out, object, "damaged_sequence", policy->damaged_sequence);
}

ckptd_code meta_read_policy(json_in *in, const cJSON *parent, arena *memory,
                            retention_policy *policy)
{
    const cJSON *object = json_object(in, parent, "retention");
    *policy = (retention_policy){0};
    policy->keep_last = json_count_or(in, object, "keep_last", 0);
    policy->keep_every = json_count_or(in, object, "keep_every", 0);
    policy->keep_best = json_count_or(in, object, "keep_best", 0);
    policy->best_is_max = json_flag(in, object, "best_is_max");
    policy->damaged_from = json_count_or(in, object, "damaged_from", 0);
    policy->damaged_to = json_count_or(in, object, "damaged_to", 0);
    policy->damaged_sequence = json_count_or(in, object, "damaged_sequence", 0);
    if (policy->keep_best > 0 && (policy->best_metric = arena_strdup(
                                      memory, json_text(in, object, "best_metric"))) == NULL) {
        return error_no_memory(in->error);
    }
    return in->code;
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
    add_if_set(out, save, "repeat", meta->repeat);
    if (meta->name != NULL) {
        json_add_text(out, save, "name", meta->name);
    }
    if (meta->second_name != NULL) {
        json_add_text(out, save, "second_name", meta->second_name);
    }
    if (meta->joins_folder) {
        json_add_flag(out, save, "joins_folder", true);
    }
    if (meta->is_capture) {
        json_add_flag(out, save, "capture", true);
        json_add_count(out, save, "signature", meta->signature);
    }

    cJSON *metrics = json_add_object(out, save, "metrics");
    for (size_t i = 0; i < meta->metric_count; i++) {
        json_add_text(out, metrics, meta->metrics[i].name,
                      text_double(meta->metrics[i].value).text);
    }
    cJSON *labels = meta->label_count > 0 ? json_add_array(out, save, "labels") : NULL;
    for (size_t i = 0; i < meta->label_count; i++) {
        json_add_text(out, labels, NULL, meta->labels[i]);
    }
    meta_write_policy(&meta->retention, out, save);
}

static ckptd_code read_name(json_in *in, const cJSON *save, const char *key, arena *memory,
                            const char **name)
{
    if (json_find(save, key) != NULL &&
        (*name = arena_strdup(memory, json_text(in, save, key))) == NULL) {
        return error_no_memory(in->error);
    }
    return in->code;
}

static ckptd_code read_labels(json_in *in, const cJSON *array, arena *memory, save_meta *meta)
{
    const char **labels = arena_alloc(memory, (size_t)cJSON_GetArraySize(array) * sizeof *labels);
    if (labels == NULL) {
        return error_no_memory(in->error);
    }
    meta->labels = labels;
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, array) {
        if (!cJSON_IsString(item)) {
            json_reject(in, "labels", "strings");
        } else if ((labels[meta->label_count++] = arena_strdup(memory, item->valuestring)) ==
                   NULL) {
            return error_no_memory(in->error);
        }
    }
    return in->code;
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
    if (ranks < 1 || ranks > CKPTD_MAX_RANKS) {
        json_reject(&in, "ranks", "from 1 to 100000");
    }
    meta->ranks = (uint32_t)ranks;
    meta->repeat = json_count_or(&in, save, "repeat", 0);
    if (meta->sequence == 0) {
        json_reject(&in, "sequence", "at least 1");
    }
    TRY(meta_read_policy(&in, save, memory, &meta->retention));
    meta->retention.damaged_epoch = meta->epoch;
    meta->joins_folder = json_flag(&in, save, "joins_folder");
    meta->is_capture = json_flag(&in, save, "capture");
    meta->signature = json_count_or(&in, save, "signature", 0);
    TRY(read_name(&in, save, "name", memory, &meta->name));
    TRY(read_name(&in, save, "second_name", memory, &meta->second_name));
    if (json_find(save, "labels") != NULL) {
        TRY(read_labels(&in, json_array(&in, save, "labels"), memory, meta));
    }
    TRY(read_metrics(&in, json_object(&in, save, "metrics"), memory, meta));
    if (meta_check(meta, error) != CKPTD_OK) {
        error->code = bad_code;
        return error_code(error);
    }
    return CKPTD_OK;
}
