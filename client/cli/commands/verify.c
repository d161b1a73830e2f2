/* ckptctl verify */
#include "client/cli/checkpoint/repair.h"
#include "client/cli/checkpoint/select.h"
#include "client/cli/checkpoint/unchecked_files.h"
#include "client/cli/commands/commands.h"
#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/progress.h"
#include "client/cli/ui/terminal.h"
#include "common/fs/folder.h"

typedef struct verify_totals {
    size_t passed;
    size_t failed;
    bool repairs;
    size_t mended_files;
    cJSON *results; /* NULL unless JSON was asked for */
} verify_totals;

/* One whose manifest is damaged is opened too, since that records the damage. */
static ckptd_code check(const ckptd_info *info, ckptd_error *error)
{
    if (info->status != CKPTD_OK && info->status != CKPTD_ERR_DAMAGED) {
        return error_set(error, info->status, "%s", info->problem);
    }
    ckptd_reader *reader = NULL;
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.hooks = (ckptd_hooks){.warn = output_warning, .progress = progress_hook};
    TRY(ckptd_reader_open(info->path, &options, &reader, error));
    const ckptd_code code = ckptd_reader_verify(reader, error);
    ckptd_reader_close(reader);
    return code;
}

static void print_result(const ckptd_info *info, ckptd_code code, const ckptd_error *error)
{
    escape_print(stdout, checkpoint_name(info));
    fputs(": ", stdout);
    if (code == CKPTD_OK) {
        terminal_print(stdout, STYLE_GOOD, "ok");
        printf(", %s\n", text_size(info->stored_bytes).text);
    } else {
        terminal_print(stdout, STYLE_BAD, checkpoint_verdict(code));
        fputs(": ", stdout);
        escape_print(stdout, error->message);
        putchar('\n');
    }
    fflush(stdout);
}

static bool is_gone(const char *path)
{
    struct stat status;
    ckptd_error error;
    return folder_stat_path(path, &status, &error) == CKPTD_ERR_NOT_FOUND;
}

static void print_repairs(const cJSON *repairs)
{
    const cJSON *each = NULL;
    cJSON_ArrayForEach (each, repairs) {
        const bool is_mended = field_flag(each, "mended");
        fputs("  ", stdout);
        escape_print(stdout, field_text(each, "file"));
        fputs(is_mended ? " was mended from " : " could not be mended: ", stdout);
        escape_print(stdout, field_text(each, is_mended ? "source" : "reason"));
        putchar('\n');
    }
    fflush(stdout);
}

static void report(const ckptd_info *info, ckptd_code code, const ckptd_error *error,
                   cJSON *repairs, verify_totals *totals)
{
    totals->passed += code == CKPTD_OK;
    totals->failed += code != CKPTD_OK;
    if (totals->results == NULL) {
        print_result(info, code, error);
        print_repairs(repairs);
        cJSON_Delete(repairs);
        return;
    }
    cJSON *result = checkpoint_json(info, code, error->message);
    if (repairs != NULL) {
        cJSON_AddItemToObject(result, "repairs", repairs);
    }
    cJSON_AddItemToArray(totals->results, result);
}

static void verify_one(const ckptd_info *info, verify_totals *totals)
{
    ckptd_error error = {0};
    ckptd_code code = check(info, &error);
    cJSON *repairs = NULL;
    if (totals->repairs && (code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_IO)) {
        repairs = cJSON_CreateArray();
        const size_t mended_files = repair_checkpoint(info->path, repairs);
        totals->mended_files += mended_files;
        code = mended_files > 0 ? check(&(ckptd_info){.path = info->path}, &error) : code;
    }
    progress_end();
    if (code != CKPTD_OK && is_gone(info->path)) {
        /* Retention does this to a run that is being written. */
        error_format(&error, code, "%s was removed meanwhile", info->path);
        output_diagnostic("%s", error.message);
        cJSON_Delete(repairs);
        return;
    }
    /* A manifest that could not be read when the run was listed may have been mended. */
    ckptd_listing *fresh = NULL;
    if (code == CKPTD_OK && info->status != CKPTD_OK &&
        ckptd_list(info->path, &fresh, &error) == CKPTD_OK && ckptd_listing_count(fresh) == 1) {
        info = ckptd_listing_get(fresh, 0);
    }
    report(info, code, &error, repairs, totals);
    ckptd_listing_free(fresh);
}

static exit_status run_verify(const arguments *args)
{
    selection chosen;
    ckptd_error error;
    if (select_checkpoints(args, &chosen, &error) != CKPTD_OK) {
        return output_failure(args->json, &error);
    }
    verify_totals all = {.repairs = args->repair,
                         .results = args->json ? cJSON_CreateArray() : NULL};
    for (size_t i = chosen.first; i < chosen.end; i++) {
        const ckptd_info *info = ckptd_listing_get(chosen.listing, i);
        progress_begin(info->raw_bytes, "verifying %zu/%zu", i - chosen.first + 1,
                       chosen.end - chosen.first);
        verify_one(info, &all);
    }
    if (!args->has_step) {
        unchecked_files_mention(args->path, chosen.listing);
    }
    ckptd_listing_free(chosen.listing);

    const size_t checked = all.passed + all.failed;
    if (checked == 0) {
        cJSON_Delete(all.results);
        error_format(&error, CKPTD_ERR_EMPTY, "no checkpoints to verify in %s", args->path);
        return output_failure(args->json, &error);
    }
    if (args->json) {
        cJSON *reply = cJSON_CreateObject();
        cJSON_AddBoolToObject(reply, "ok", all.failed == 0);
        cJSON_AddItemToObject(reply, "checkpoints", all.results);
        output_json(reply);
    } else {
        printf("%zu checkpoint%s: %zu ok, %zu failed", checked, output_plural(checked), all.passed,
               all.failed);
        if (all.repairs) {
            printf("; %zu file%s mended", all.mended_files, output_plural(all.mended_files));
        }
        putchar('\n');
    }
    return all.failed == 0 ? EXIT_OK : EXIT_FAILED;
}

const command command_verify = {
    .name = "verify",
    .summary = "Check every stored byte",
    .details = "PATH is one checkpoint's folder, a lone file, a label, or a run or a folder of\n"
               "lone files, which is checked whole.\n"
               "Every chunk is decoded and compared with its hash, and damaged files are named.\n"
               "What it finds is recorded in the run, so that no later save relies on it.\n"
               "--repair replaces a damaged file with an intact copy from another checkpoint.\n"
               "The exit status is 1 if any checkpoint fails, or if there is none.\n"
               "\nExamples:\n"
               "  ckptctl verify runs/gpt2\n"
               "  ckptctl verify --repair runs/gpt2\n"
               "  ckptctl verify /backup/000042-step-1000\n",
    .operands = {OPERAND_PATH},
    .takes = TAKES_STEP | TAKES_REPAIR | TAKES_JSON,
    .run = run_verify,
};
