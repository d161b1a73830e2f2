/* ckptctl cp */
#include <inttypes.h>
#include <string.h>

#include "client/cli/checkpoint/select.h"
#include "client/cli/commands/commands.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/progress.h"
#include "client/cli/ui/signals.h"

static void print_copy(const ckptd_info *info)
{
    printf("copied step %" PRId64 ", %s, to ", info->step, text_size(info->stored_bytes).text);
    escape_print(stdout, info->path);
    putchar('\n');
}

static void copy_one(const arguments *args, const char *path, const char *destination,
                     cJSON *copied, ckptd_error *failure)
{
    ckptd_copy_options options = CKPTD_COPY_OPTIONS_INIT;
    options.hooks = (ckptd_hooks){output_warning, signals_interrupted, progress_hook, NULL};
    options.step = args->step;
    options.has_step = args->has_step;
    options.force = args->force;
    ckptd_listing *copy = NULL;
    ckptd_error error;
    progress_begin(0, "copying");
    const ckptd_code code = ckptd_copy(path, destination, &options, &copy, &error);
    progress_end();
    const ckptd_info *info = ckptd_listing_get(copy, 0);
    if (info != NULL && args->json) {
        cJSON_AddItemToArray(copied, checkpoint_json(info, info->status, info->problem));
    } else if (info != NULL) {
        print_copy(info);
    }
    if (info != NULL && info->membership == CKPTD_RENAMED &&
        destination[strlen(destination) - 1] == '/') {
        output_diagnostic("a run does not resume from %s, since it was not saved under that name",
                          info->path);
    }
    ckptd_listing_free(copy);
    fflush(stdout);
    signals_deliver();
    if (code != CKPTD_OK) {
        output_diagnostic("%s", error.message);
        *failure = error;
    }
}

/* Several copies cannot all become that path, so it must be able to hold them. */
static ckptd_code check_can_hold(const char *destination, ckptd_error *error)
{
    ckptd_listing *listing = NULL;
    ckptd_list(destination, &listing, NULL);
    const ckptd_info *first = ckptd_listing_get(listing, 0);
    const bool is_checkpoint = first != NULL && first->membership == CKPTD_ALONE;
    ckptd_listing_free(listing);
    if (is_checkpoint) {
        return error_set(error, CKPTD_ERR_INVALID, "%s is a checkpoint, and cannot hold others",
                         destination);
    }
    return CKPTD_OK;
}

static exit_status run_cp(const arguments *args)
{
    const size_t count = args->operand_count - 1;
    const char *last = args->operands[count];
    ckptd_error failure = {0};
    if (count > 1 && check_can_hold(last, &failure) != CKPTD_OK) {
        return output_failure(args->json, &failure);
    }
    buffer destination = {0};
    buffer_printf(&destination, "%s%s", last, count > 1 && last[0] != '\0' ? "/" : "");
    cJSON *copied = cJSON_CreateArray();
    signals_defer(); /* so that the unfinished copy is removed first */
    for (size_t i = 0; i < count; i++) {
        copy_one(args, args->operands[i], alloc_text(&destination), copied, &failure);
    }
    buffer_free(&destination);
    cJSON *reply = output_outcome(&failure);
    cJSON_AddItemToObject(reply, "copied", copied);
    (args->json ? output_json : cJSON_Delete)(reply);
    return failure.code == CKPTD_OK ? EXIT_OK : EXIT_FAILED;
}

const command command_cp = {
    .name = "cp",
    .summary = "Copy checkpoints, and verify the copies",
    .details =
        "PATH is one checkpoint's folder, a label, or a run, which stands for its latest. If\n"
        "DEST is a folder or ends in a slash, the copy goes into it under the checkpoint's own\n"
        "name, and a new run there resumes from it. Otherwise DEST is the copy. It shares no\n"
        "bytes with the original, and appears only once it is synced and verified. It is safe\n"
        "beside a job that writes either run.\n"
        "\nExamples:\n"
        "  ckptctl cp runs/gpt2/best /backup/gpt2-best\n"
        "  ckptctl cp runs/gpt2 runs/gpt2-lower-lr/ --step 2000\n",
    .operands = {OPERAND_PATH, {"DEST", "the copy's path, or a folder for it"}},
    .repeats_first_operand = true,
    .letters = "frRa",
    .takes = TAKES_COPYING | TAKES_JSON,
    .run = run_cp,
};
