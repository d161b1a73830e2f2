/* ckptctl show */
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>

#include "client/cli/checkpoint/select.h"
#include "client/cli/commands/commands.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/table.h"
#include "client/lib/internal/internal.h"
#include "common/format/stock_file.h"
#include "common/fs/folder.h"

static void add_labels_and_files(table *rows, const ckptd_reader *reader, const ckptd_info *info)
{
    for (size_t i = 0; i < info->label_count; i++) {
        table_add(rows, "%s", i == 0 ? "labels" : "");
        table_add(rows, "%s", info->labels[i]);
    }
    const ckptd_file *side = NULL;
    for (size_t i = 0; (side = ckptd_reader_file(reader, i)) != NULL; i++) {
        table_add(rows, "%s", i == 0 ? "side files" : "");
        table_add(rows, "%s (%s)", side->name, text_size(side->size_bytes).text);
    }
}

static void add_captured_files(table *rows, const ckptd_reader *reader)
{
    captured_file each;
    for (size_t i = 0; reader_describe_file(reader, i, &each); i++) {
        const short_text size = text_size(each.size_bytes);
        table_add(rows, "%s", i == 0 ? "files" : "");
        if (each.format == CKPTD_NO_FORMAT) {
            table_add(rows, "%s (%s)", each.path, size.text);
        } else {
            table_add(rows, "%s (%s), under '%s'", each.path, size.text, each.key);
        }
    }
}

static void add_origin(table *rows, const ckptd_reader *reader, const ckptd_info *info)
{
    if (info->kind == CKPTD_LONE_FILE) {
        table_add(rows, "kind");
        table_add(rows, "a lone %s file",
                  reader_lone_format(reader) == CKPTD_TORCH_ZIP ? "torch.save" : "safetensors");
        return;
    }
    if (info->kind == CKPTD_CAPTURED) {
        table_add(rows, "kind");
        table_add(rows, "captured");
    }
    if (info->name != NULL) {
        table_add(rows, "saved as");
        table_add(rows, "%s", info->name);
    }
    if (info->membership != CKPTD_ALONE) {
        table_add(rows, "role");
        checkpoint_add_role(rows, info);
    }
}

static void print_summary(const ckptd_reader *reader, const ckptd_info *info)
{
    table rows = {.alignment = "ll"};
    table_add(&rows, "checkpoint");
    table_add(&rows, "%s", info->path);
    add_origin(&rows, reader, info);
    table_add(&rows, "step");
    table_add(&rows, "%s", checkpoint_step(info).text);
    table_add(&rows, "saved");
    table_add(&rows, "%s by %" PRIu32 " rank%s", checkpoint_time(info).text, info->ranks,
              output_plural(info->ranks));
    if (info->kind != CKPTD_LONE_FILE) {
        table_add(&rows, "identity");
        table_add(&rows,
                  "epoch %" PRIu64 ", sequence %" PRIu64 ", lineage %" PRIu64 ", format %" PRIu32,
                  info->epoch, info->sequence, info->lineage, info->format_version);
    }
    table_add(&rows, "size");
    table_add(&rows, "%s in %" PRIu64 " tensor%s, stored in %s", text_size(info->raw_bytes).text,
              info->tensor_count, output_plural(info->tensor_count),
              text_size(info->stored_bytes).text);
    if (info->nan_tensors > 0) {
        table_add(&rows, "flags");
        table_add(&rows, "NaN in %" PRIu64 " tensor%s", info->nan_tensors,
                  output_plural(info->nan_tensors));
    }
    for (size_t i = 0; i < info->metric_count; i++) {
        table_add(&rows, "%s", i == 0 ? "metrics" : "");
        table_add(&rows, "%s = %s", info->metrics[i].name,
                  text_double(info->metrics[i].value).text);
    }
    add_labels_and_files(&rows, reader, info);
    add_captured_files(&rows, reader);
    table_print(&rows, stdout);
}

static void add_shape(table *rows, const ckptd_entry *entry)
{
    char text[CKPTD_MAX_DIMS * sizeof ", 18446744073709551615"] = "";
    size_t length = 0;
    for (uint32_t i = 0; i < entry->ndim && i < CKPTD_MAX_DIMS; i++) {
        length += (size_t)snprintf(text + length, sizeof text - length, "%s%" PRIu64,
                                   i > 0 ? ", " : "", entry->shape[i]);
    }
    table_add(rows, "[%s]", text);
}

static const char *sharing_name(const ckptd_entry *entry)
{
    switch (entry->sharing) {
    case CKPTD_SHARDED:
        return "sharded";
    case CKPTD_REPLICATED:
        return "replicated";
    default:
        return "per-rank";
    }
}

static void print_text(const ckptd_reader *reader, const ckptd_info *info)
{
    print_summary(reader, info);
    putchar('\n');
    const bool of_many = info->ranks > 1 && info->kind == CKPTD_PACKS;
    table rows = {.alignment = of_many ? "llllrrl" : "lllrrl"};
    table_add_words(&rows, of_many ? "NAME DTYPE SHAPE SHARING RAW STORED RATIO"
                                   : "NAME DTYPE SHAPE RAW STORED RATIO");
    for (size_t i = 0; i < ckptd_reader_count(reader); i++) {
        const ckptd_entry *entry = ckptd_reader_entry(reader, i);
        if (stock_file_is_member(entry)) {
            continue;
        }
        table_add(&rows, "%s", entry->name);
        table_add(&rows, "%s", ckptd_dtype_name(entry->dtype));
        add_shape(&rows, entry);
        if (of_many) {
            table_add(&rows, "%s", sharing_name(entry));
        }
        table_add(&rows, "%s", text_size(entry->size_bytes).text);
        const char *flag = entry->has_nan ? "  NaN" : "";
        if (entry->alias_of != NULL) {
            table_add(&rows, "-");
            table_add(&rows, "alias of %s%s", entry->alias_of, flag);
        } else if (entry->view_of != NULL) {
            table_add(&rows, "-");
            table_add(&rows, "view of %s", entry->view_of);
        } else {
            table_add(&rows, "%s", text_size(entry->stored_bytes).text);
            table_add(&rows, "%s%s", checkpoint_ratio(entry->stored_bytes, entry->size_bytes).text,
                      flag);
        }
    }
    table_print(&rows, stdout);
}

static cJSON *entry_json(const ckptd_entry *entry)
{
    cJSON *object = cJSON_CreateObject();
    cJSON_AddStringToObject(object, "name", entry->name);
    output_add_type(object, entry);
    cJSON_AddStringToObject(object, "sharing", sharing_name(entry));
    output_add_count(object, "raw_bytes", entry->size_bytes);
    output_add_count(object, "stored_bytes", entry->stored_bytes);
    cJSON_AddBoolToObject(object, "has_nan", entry->has_nan != 0);
    if (entry->alias_of != NULL) {
        cJSON_AddStringToObject(object, "alias_of", entry->alias_of);
    }
    if (entry->view_of != NULL) {
        cJSON_AddStringToObject(object, "view_of", entry->view_of);
    }
    return object;
}

static cJSON *add_file_json(cJSON *files, const char *name, uint64_t size_bytes)
{
    cJSON *item = cJSON_CreateObject();
    cJSON_AddStringToObject(item, "name", name);
    output_add_count(item, "size_bytes", size_bytes);
    cJSON_AddItemToArray(files, item);
    return item;
}

static void print_json(const ckptd_reader *reader, const ckptd_info *info)
{
    cJSON *reply = checkpoint_json(info, CKPTD_OK, NULL);
    cJSON *files = cJSON_AddArrayToObject(reply, "files");
    const ckptd_file *side = NULL;
    for (size_t i = 0; (side = ckptd_reader_file(reader, i)) != NULL; i++) {
        add_file_json(files, side->name, side->size_bytes);
    }
    captured_file other;
    for (size_t i = 0; reader_describe_file(reader, i, &other); i++) {
        cJSON *item = add_file_json(files, other.path, other.size_bytes);
        if (other.format != CKPTD_NO_FORMAT) {
            cJSON_AddStringToObject(item, "format", stock_file_format_name(other.format));
            cJSON_AddStringToObject(item, "key", other.key);
        }
    }
    if (info->kind == CKPTD_LONE_FILE) {
        cJSON_AddStringToObject(reply, "format",
                                stock_file_format_name(reader_lone_format(reader)));
    }
    cJSON *tensors = cJSON_AddArrayToObject(reply, "tensors");
    for (size_t i = 0; i < ckptd_reader_count(reader); i++) {
        const ckptd_entry *entry = ckptd_reader_entry(reader, i);
        if (!stock_file_is_member(entry)) {
            cJSON_AddItemToArray(tensors, entry_json(entry));
        }
    }
    output_json(reply);
}

/* Only the run knows the labels of a checkpoint, and what it is to the run. They last as long as
 * the listing, which may be NULL. */
static ckptd_listing *ask_run(ckptd_info *info)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", info->path);
    ckptd_error error;
    if (info->membership == CKPTD_ALONE &&
        folder_resolve_path(info->path, path, &error) != CKPTD_OK) {
        return NULL;
    }
    char last[PATH_MAX];
    memcpy(last, path, sizeof last);
    const char *name = basename(last);
    ckptd_listing *listing = NULL;
    ckptd_list(dirname(path), &listing, NULL);
    for (size_t i = 0; i < ckptd_listing_count(listing); i++) {
        const ckptd_info *listed = ckptd_listing_get(listing, i);
        if (strcmp(checkpoint_name(listed), name) == 0 && listed->time_ms == info->time_ms) {
            info->labels = listed->labels;
            info->label_count = listed->label_count;
            info->membership = listed->membership;
            info->duplicate_of = listed->duplicate_of;
            info->is_latest = listed->is_latest;
        }
    }
    return listing;
}

static exit_status run_show(const arguments *args)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.hooks.warn = output_warning;
    options.step = args->step;
    options.has_step = args->has_step;
    ckptd_reader *reader = NULL;
    ckptd_error error;
    if (ckptd_reader_open(args->path, &options, &reader, &error) != CKPTD_OK) {
        return output_failure(args->json, &error);
    }
    ckptd_info info = *ckptd_reader_info(reader);
    ckptd_listing *listing = ask_run(&info);
    const exit_status status = reader_passed_over_damage(reader) ? EXIT_FAILED : EXIT_OK;
    (args->json ? print_json : print_text)(reader, &info);
    ckptd_listing_free(listing);
    ckptd_reader_close(reader);
    return status;
}

const command command_show = {
    .name = "show",
    .summary = "Describe one checkpoint and its tensors",
    .details = "PATH is one checkpoint's folder, a lone file, a label, or a run, which stands for\n"
               "its latest. If that one's manifest or index is damaged, the next older is shown,\n"
               "with a warning, and the exit status is 1. No tensor data is read.\n"
               "\nExamples:\n"
               "  ckptctl show runs/gpt2\n"
               "  ckptctl show runs/gpt2 --step 1000 --json | jq -r '.tensors[].name'\n",
    .operands = {OPERAND_PATH},
    .takes = TAKES_STEP | TAKES_JSON,
    .run = run_show,
};
