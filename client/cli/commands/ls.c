/* ckptctl ls */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/checkpoint/select.h"
#include "client/cli/commands/commands.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/table.h"

static void add_metrics(table *rows, const ckptd_info *info)
{
    buffer text = {0};
    for (size_t i = 0; i < info->metric_count; i++) {
        buffer_printf(&text, "%s%s=%g", i > 0 ? " " : "", info->metrics[i].name,
                      info->metrics[i].value);
    }
    table_add(rows, "%s", alloc_text(&text));
    buffer_free(&text);
}

static void add_labels(table *rows, const ckptd_info *info)
{
    buffer text = {0};
    for (size_t i = 0; i < info->label_count; i++) {
        buffer_printf(&text, "%s%s", i > 0 ? "," : "", info->labels[i]);
    }
    table_add(rows, "%s", info->label_count > 0 ? alloc_text(&text) : "-");
    buffer_free(&text);
}

/* Columns that are left out where they would say nothing. */
typedef struct optional_columns {
    bool ranks;
    bool links;
    bool lineage;
    bool nan;
    bool labels;
    bool role;
    bool kind;
} optional_columns;

static optional_columns choose_columns(const ckptd_listing *listing)
{
    optional_columns shown = {0};
    uint64_t lineage = 0;
    for (size_t i = 0; i < ckptd_listing_count(listing); i++) {
        const ckptd_info *info = ckptd_listing_get(listing, i);
        shown.role |= info->membership == CKPTD_COPIED || info->membership == CKPTD_RENAMED ||
                      info->duplicate_of != NULL;
        shown.kind |= info->kind != CKPTD_PACKS;
        if (info->status == CKPTD_OK) {
            shown.lineage |= lineage != 0 && info->lineage != lineage;
            shown.ranks |= info->ranks > 1;
            shown.links |= info->new_bytes != info->stored_bytes;
            shown.nan |= info->nan_tensors > 0;
            shown.labels |= info->label_count > 0;
            lineage = info->lineage;
        }
    }
    return shown;
}

static void add_row(table *rows, const ckptd_info *info, optional_columns shown)
{
    table_add(rows, "%s", checkpoint_name(info));
    table_add(rows, "%s", checkpoint_step(info).text);
    if (shown.kind) {
        table_add(rows, "%s", checkpoint_kind(info) != NULL ? checkpoint_kind(info) : "-");
    }
    if (shown.role) {
        checkpoint_add_role(rows, info);
    }
    if (info->status != CKPTD_OK) {
        for (size_t column = 2U + shown.kind + shown.role; rows->alignment[column + 1] != '\0';
             column++) {
            table_add(rows, "-");
        }
        table_add(rows, "%s: %s", checkpoint_verdict(info->status), info->problem);
        return;
    }
    table_add(rows, "%s", checkpoint_time(info).text);
    if (shown.ranks) {
        table_add(rows, "%" PRIu32, info->ranks);
    }
    table_add(rows, "%" PRIu64, info->tensor_count);
    table_add(rows, "%s", text_size(info->raw_bytes).text);
    table_add(rows, "%s", text_size(info->stored_bytes).text);
    if (shown.links) {
        table_add(rows, "%s", text_size(info->new_bytes).text);
    }
    table_add(rows, "%s", checkpoint_ratio(info->stored_bytes, info->raw_bytes).text);
    if (shown.lineage) {
        table_add(rows, "%" PRIu64, info->lineage);
    }
    if (shown.nan && info->nan_tensors == 0) {
        table_add(rows, "-");
    } else if (shown.nan) {
        table_add(rows, "NaN in %" PRIu64, info->nan_tensors);
    }
    if (shown.labels) {
        add_labels(rows, info);
    }
    add_metrics(rows, info);
}

typedef ARRAY(const ckptd_info *) info_list;

/* The folders that the run does not resume from come first, so that the last row is the newest that
 * it does. */
static info_list put_in_order(const selection *chosen)
{
    const ckptd_membership resumable = select_resumable(chosen->listing);
    info_list ordered = {0};
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = chosen->first; i < chosen->end; i++) {
            const ckptd_info *info = ckptd_listing_get(chosen->listing, i);
            if ((info->membership == resumable) == (pass == 1)) {
                alloc_push(&ordered, info);
            }
        }
    }
    return ordered;
}

static void print_text(const char *path, const ckptd_listing *listing, const info_list *listed)
{
    if (listed->count == 0) {
        fputs("no checkpoints in ", stdout);
        escape_print(stdout, path);
        putchar('\n');
        return;
    }
    const optional_columns shown = choose_columns(listing);
    char alignment[TABLE_MAX_COLUMNS];
    char header[128];
    snprintf(alignment, sizeof alignment, "lr%s%sl%s%srrrr%s%s%sl", shown.kind ? "l" : "",
             shown.role ? "l" : "", shown.ranks ? "r" : "", shown.links ? "r" : "",
             shown.lineage ? "r" : "", shown.nan ? "l" : "", shown.labels ? "l" : "");
    snprintf(header, sizeof header,
             "CHECKPOINT STEP %s%sSAVED %sTENSORS RAW STORED %sRATIO %s%s%sMETRICS",
             shown.kind ? "KIND " : "", shown.role ? "ROLE " : "", shown.ranks ? "RANKS " : "",
             shown.links ? "NEW " : "", shown.lineage ? "LINEAGE " : "", shown.nan ? "FLAGS " : "",
             shown.labels ? "LABELS " : "");
    table rows = {.alignment = alignment};
    table_add_words(&rows, header);
    for (size_t i = 0; i < listed->count; i++) {
        add_row(&rows, listed->items[i], shown);
    }
    table_print(&rows, stdout);
}

static void print_json(const info_list *listed, bool all_read)
{
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddBoolToObject(reply, "ok", all_read);
    cJSON *list = cJSON_AddArrayToObject(reply, "checkpoints");
    for (size_t i = 0; i < listed->count; i++) {
        const ckptd_info *info = listed->items[i];
        cJSON_AddItemToArray(list, checkpoint_json(info, info->status, info->problem));
    }
    output_json(reply);
}

static exit_status run_ls(const arguments *args)
{
    selection chosen;
    ckptd_error error;
    if (select_checkpoints(args, &chosen, &error) != CKPTD_OK) {
        return output_failure(args->json, &error);
    }
    const info_list listed = put_in_order(&chosen);
    bool all_read = true;
    for (size_t i = 0; i < listed.count; i++) {
        all_read &= listed.items[i]->status == CKPTD_OK;
    }
    if (args->json) {
        print_json(&listed, all_read);
    } else {
        print_text(args->path, chosen.listing, &listed);
    }
    free((void *)listed.items);
    ckptd_listing_free(chosen.listing);
    return all_read ? EXIT_OK : EXIT_FAILED;
}

const command command_ls = {
    .name = "ls",
    .summary = "List a run's checkpoints, oldest first",
    .details =
        "PATH is a run, a label, one checkpoint's folder, a lone file that ckptd wrote, or a\n"
        "folder of such files. No tensor data is read. A checkpoint that cannot be read is\n"
        "listed with the cause, and the exit status is 1.\n"
        "Folders that the run does not resume from come first, so the last row is its latest.\n"
        "ROLE (a member, which the run may prune, or a folder that was copied in or renamed),\n"
        "RANKS, NEW (stored bytes that are not links to an earlier checkpoint's), LINEAGE,\n"
        "KIND (packs, captured or file), FLAGS (tensors with NaN) and LABELS appear only in\n"
        "runs that need them.\n"
        "\nExamples:\n"
        "  ckptctl ls runs/gpt2\n"
        "  ckptctl ls runs/gpt2 --json | jq '.checkpoints[-1].step'\n",
    .operands = {OPERAND_PATH},
    .takes = TAKES_STEP | TAKES_JSON,
    .run = run_ls,
};
