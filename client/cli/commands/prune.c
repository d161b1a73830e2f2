/* ckptctl prune */
#include "client/cli/checkpoint/select.h"
#include "client/cli/commands/commands.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/output.h"

static void print_text(const ckptd_listing *removed, bool dry_run)
{
    const char *verb = dry_run ? "would remove" : "removed";
    const size_t count = ckptd_listing_count(removed);
    uint64_t stored_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        const ckptd_info *info = ckptd_listing_get(removed, i);
        printf("%s ", verb);
        escape_print(stdout, checkpoint_name(info));
        putchar('\n');
        stored_bytes += info->stored_bytes;
    }
    if (count == 0) {
        puts("nothing to remove");
    } else {
        printf("%zu checkpoint%s, %s\n", count, output_plural(count), text_size(stored_bytes).text);
    }
}

static void print_json(const ckptd_listing *removed, bool dry_run)
{
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddBoolToObject(reply, "ok", true);
    cJSON_AddBoolToObject(reply, "dry_run", dry_run);
    cJSON *list = cJSON_AddArrayToObject(reply, "removed");
    for (size_t i = 0; i < ckptd_listing_count(removed); i++) {
        const ckptd_info *info = ckptd_listing_get(removed, i);
        cJSON_AddItemToArray(list, checkpoint_json(info, info->status, info->problem));
    }
    output_json(reply);
}

static exit_status run_prune(const arguments *args)
{
    ckptd_listing *removed = NULL;
    ckptd_error error;
    if (ckptd_prune(args->path, &args->pruning, &removed, &error) != CKPTD_OK) {
        return output_failure(args->json, &error);
    }
    (args->json ? print_json : print_text)(removed, args->pruning.dry_run != 0);
    ckptd_listing_free(removed);
    return EXIT_OK;
}

const command command_prune = {
    .name = "prune",
    .summary = "Remove the checkpoints that a retention policy does not keep",
    .details = "PATH is a run. With no --keep option, the policy is the one that the job saved\n"
               "with, which may be to keep everything. The newest checkpoint, the newest without\n"
               "NaN, those that a link leads to, those of other lineages and folders that were\n"
               "copied in or renamed always stay. Nothing is removed unless the newest verifies.\n"
               "It is safe beside a job that writes the run.\n"
               "\nExamples:\n"
               "  ckptctl prune runs/gpt2 --keep-last 3 --keep-every 10000 --dry-run\n"
               "  ckptctl prune runs/gpt2 --keep-best loss:min:2\n",
    .operands = {OPERAND_PATH},
    .takes = TAKES_PRUNING | TAKES_JSON,
    .run = run_prune,
};
