#include "client/cli/checkpoint/select.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "client/cli/ui/output.h"
#include "common/interop/foreign_formats.h"
#include "common/util/error.h"

ckptd_membership select_resumable(const ckptd_listing *listing)
{
    for (size_t i = 0; i < ckptd_listing_count(listing); i++) {
        if (ckptd_listing_get(listing, i)->membership == CKPTD_MEMBER) {
            return CKPTD_MEMBER;
        }
    }
    return CKPTD_COPIED;
}

/* As a reader chooses: the newest that the run may resume from, else the newest that can be read,
 * else the newest. The listing's count if there is none. */
static size_t find_step(const ckptd_listing *listing, int64_t step)
{
    const ckptd_membership resumable = select_resumable(listing);
    size_t found = ckptd_listing_count(listing);
    int best = -1;
    for (size_t i = 0; i < ckptd_listing_count(listing); i++) {
        const ckptd_info *info = ckptd_listing_get(listing, i);
        const int merit = info->membership == resumable ? 2 : info->status == CKPTD_OK;
        if (info->step == step && merit >= best) {
            found = i;
            best = merit;
        }
    }
    return found;
}

ckptd_code select_checkpoints(const arguments *args, selection *chosen, ckptd_error *error)
{
    *chosen = (selection){0};
    TRY(ckptd_list(args->path, &chosen->listing, error));
    chosen->end = ckptd_listing_count(chosen->listing);
    error_format(error, CKPTD_ERR_EMPTY, "%s has no ckptd checkpoint", args->path);
    if (chosen->end == 0 && foreign_formats_mention(args->path, error)) {
        output_diagnostic("%s", error->message);
    }
    if (!args->has_step) {
        return CKPTD_OK;
    }
    chosen->first = find_step(chosen->listing, args->step);
    if (chosen->first < chosen->end) {
        chosen->end = chosen->first + 1;
        return CKPTD_OK;
    }
    ckptd_listing_free(chosen->listing);
    return error_set(error, CKPTD_ERR_NOT_FOUND, "%s has no checkpoint of step %" PRId64,
                     args->path, args->step);
}

const char *checkpoint_name(const ckptd_info *info)
{
    const char *slash = strrchr(info->path, '/');
    return slash != NULL && slash[1] != '\0' ? slash + 1 : info->path;
}

static const char *membership_name(ckptd_membership membership)
{
    switch (membership) {
    case CKPTD_MEMBER:
        return "member";
    case CKPTD_COPIED:
        return "copied";
    case CKPTD_RENAMED:
        return "renamed";
    default:
        return "alone";
    }
}

void checkpoint_add_role(table *rows, const ckptd_info *info)
{
    const char *membership =
        info->kind == CKPTD_LONE_FILE ? "lone" : membership_name(info->membership);
    if (info->duplicate_of != NULL) {
        table_add(rows, "%s, same as %s", membership, info->duplicate_of);
    } else {
        table_add(rows, "%s%s", membership, info->is_latest ? ", latest" : "");
    }
}

const char *checkpoint_kind(const ckptd_info *info)
{
    if (info->kind == CKPTD_LONE_FILE) {
        return "file";
    }
    if (info->status != CKPTD_OK) {
        return NULL;
    }
    return info->kind == CKPTD_CAPTURED ? "captured" : "packs";
}

short_text checkpoint_step(const ckptd_info *info)
{
    short_text out = {"-"};
    if (info->kind != CKPTD_LONE_FILE || info->step != 0) {
        snprintf(out.text, sizeof out.text, "%" PRId64, info->step);
    }
    return out;
}

const char *checkpoint_verdict(ckptd_code code)
{
    return code == CKPTD_ERR_DAMAGED ? "damaged" : "unreadable";
}

short_text checkpoint_time(const ckptd_info *info)
{
    short_text out = {"-"};
    const time_t seconds = (time_t)(info->time_ms / 1000);
    struct tm local;
    if (localtime_r(&seconds, &local) != NULL) {
        strftime(out.text, sizeof out.text, "%Y-%m-%d %H:%M:%S", &local);
    }
    return out;
}

short_text checkpoint_ratio(uint64_t stored_bytes, uint64_t raw_bytes)
{
    short_text out = {"-"};
    if (raw_bytes > 0) {
        snprintf(out.text, sizeof out.text, "%.2f", (double)stored_bytes / (double)raw_bytes);
    }
    return out;
}

static void add_text_or_null(cJSON *object, const char *name, const char *text)
{
    cJSON_AddItemToObject(object, name,
                          text != NULL ? cJSON_CreateString(text) : cJSON_CreateNull());
}

static void add_manifest(cJSON *object, const ckptd_info *info)
{
    add_text_or_null(object, "saved_as", info->name);
    add_text_or_null(object, "duplicate_of", info->duplicate_of);
    output_add_count(object, "time_ms", (uint64_t)info->time_ms);
    output_add_count(object, "format_version", info->format_version);
    output_add_count(object, "ranks", info->ranks);
    output_add_count(object, "epoch", info->epoch);
    output_add_count(object, "sequence", info->sequence);
    output_add_count(object, "lineage", info->lineage);
    output_add_count(object, "tensor_count", info->tensor_count);
    output_add_count(object, "raw_bytes", info->raw_bytes);
    output_add_count(object, "stored_bytes", info->stored_bytes);
    output_add_count(object, "new_bytes", info->new_bytes);
    output_add_count(object, "nan_tensors", info->nan_tensors);
    cJSON *labels = cJSON_AddArrayToObject(object, "labels");
    for (size_t i = 0; i < info->label_count; i++) {
        cJSON_AddItemToArray(labels, cJSON_CreateString(info->labels[i]));
    }
    cJSON *metrics = cJSON_AddObjectToObject(object, "metrics");
    for (size_t i = 0; i < info->metric_count; i++) {
        output_add_double(metrics, info->metrics[i].name, info->metrics[i].value);
    }
}

cJSON *checkpoint_json(const ckptd_info *info, ckptd_code code, const char *problem)
{
    cJSON *object = cJSON_CreateObject();
    cJSON_AddBoolToObject(object, "ok", code == CKPTD_OK);
    cJSON_AddStringToObject(object, "path", info->path);
    output_add_count(object, "commit", info->commit);
    cJSON_AddNumberToObject(object, "step", (double)info->step);
    cJSON_AddStringToObject(object, "name", checkpoint_name(info));
    add_text_or_null(object, "kind", checkpoint_kind(info));
    cJSON_AddStringToObject(object, "membership", membership_name(info->membership));
    cJSON_AddBoolToObject(object, "latest", info->is_latest != 0);
    if (code == CKPTD_OK) {
        add_manifest(object, info);
    } else {
        output_add_error(object, code, problem);
    }
    return object;
}
