/* ckptctl verify */
#include <errno.h>
#include <unistd.h>

#include "client/cli/checkpoint/select.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/progress.h"
#include "client/cli/ui/terminal.h"
#include "common/util/error.h"

typedef struct tally {
    size_t sound;
    size_t failed;
    cJSON *results; /* NULL unless JSON was asked for */
} tally;

static ckptd_code check(const ckptd_info *info, ckptd_error *error)
{
    if (info->status != CKPTD_OK) {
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
    output_text(stdout, checkpoint_name(info));
    fputs(": ", stdout);
    if (code == CKPTD_OK) {
        terminal_print(stdout, TINT_GOOD, "ok");
        printf(", %s\n", text_size(info->stored_bytes).text);
    } else {
        terminal_print(stdout, TINT_BAD, checkpoint_verdict(code));
        fputs(": ", stdout);
        output_text(stdout, error->message);
        putchar('\n');
    }
    fflush(stdout);
}

static void verify_one(const ckptd_info *info, tally *so_far)
{
    ckptd_error error = {0};
    const ckptd_code code = check(info, &error);
    progress_end();
    if (code != CKPTD_OK && access(info->path, F_OK) != 0 && errno == ENOENT) {
        /* Retention does this to a run that is being written. */
        error_format(&error, code, "%s was removed meanwhile", info->path);
        output_complain(error.message);
        return;
    }
    so_far->sound += code == CKPTD_OK;
    so_far->failed += code != CKPTD_OK;
    if (so_far->results != NULL) {
        cJSON_AddItemToArray(so_far->results, checkpoint_json(info, code, error.message));
    } else {
        print_result(info, code, &error);
    }
}

static exit_status run_verify(const arguments *given)
{
    selection chosen;
    ckptd_error error;
    if (select_checkpoints(given, &chosen, &error) != CKPTD_OK) {
        return output_failure(given, &error);
    }
    tally all = {.results = given->json ? cJSON_CreateArray() : NULL};
    for (size_t i = chosen.first; i < chosen.end; i++) {
        const ckptd_info *info = ckptd_listing_get(chosen.listing, i);
        progress_begin(info->raw_bytes, "verifying %zu/%zu", i - chosen.first + 1,
                       chosen.end - chosen.first);
        verify_one(info, &all);
    }
    ckptd_listing_free(chosen.listing);

    const size_t checked = all.sound + all.failed;
    if (checked == 0) {
        cJSON_Delete(all.results);
        error_format(&error, CKPTD_ERR_EMPTY, "no checkpoints to verify in %s", given->path);
        return output_failure(given, &error);
    }
    if (given->json) {
        cJSON *reply = cJSON_CreateObject();
        cJSON_AddBoolToObject(reply, "ok", all.failed == 0);
        cJSON_AddItemToObject(reply, "checkpoints", all.results);
        output_json(reply);
    } else {
        printf("%zu checkpoint%s: %zu ok, %zu failed\n", checked, output_plural(checked), all.sound,
               all.failed);
    }
    return all.failed == 0 ? EXIT_FINE : EXIT_FAILED;
}

const command command_verify = {
    .name = "verify",
    .summary = "Check every stored byte",
    .details = "PATH is one checkpoint's folder, a label, or a run, which is checked whole.\n"
               "Every chunk is decoded and compared with its hash, and damaged files are named.\n"
               "The exit status is 1 if any checkpoint fails, or if there is none.\n"
               "\nExamples:\n"
               "  ckptctl verify runs/gpt2\n"
               "  ckptctl verify /backup/000042-step-1000\n",
    .operands = {OPERAND_PATH},
    .takes = TAKES_STEP | TAKES_JSON,
    .run = run_verify,
};
