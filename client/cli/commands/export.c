/* ckptctl export */
#include "client/cli/commands/commands.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/progress.h"
#include "client/cli/ui/signals.h"
#include "common/util/text.h"

static void note_progress(void *written_bytes, uint64_t done_bytes, uint64_t total_bytes)
{
    progress_update(done_bytes, total_bytes);
    *(uint64_t *)written_bytes = done_bytes;
}

static void print_result(const arguments *args, uint64_t written_bytes)
{
    if (args->json) {
        cJSON *reply = cJSON_CreateObject();
        cJSON_AddTrueToObject(reply, "ok");
        cJSON_AddStringToObject(reply, "path", args->second_path);
        output_add_count(reply, "raw_bytes", written_bytes);
        output_json(reply);
    } else {
        printf("exported %s to ", text_size(written_bytes).text);
        escape_print(stdout, args->second_path);
        putchar('\n');
    }
}

static exit_status run_export(const arguments *args)
{
    uint64_t written_bytes = 0;
    ckptd_export_options options = CKPTD_EXPORT_OPTIONS_INIT;
    options.hooks =
        (ckptd_hooks){output_warning, signals_interrupted, note_progress, &written_bytes};
    options.step = args->step;
    options.has_step = args->has_step;
    options.key = args->key;
    options.dtype = args->dtype;
    options.max_shard_bytes = args->max_shard_bytes;
    options.force = args->force;
    signals_defer(); /* so that the drafts are removed first */
    progress_begin(0, "exporting");
    ckptd_error error;
    const ckptd_code code = ckptd_export(args->path, args->second_path, &options, &error);
    progress_end();
    if (code == CKPTD_ERR_INTERRUPTED) {
        signals_deliver();
    }
    if (code != CKPTD_OK) {
        return output_failure(args->json, &error);
    }
    print_result(args, written_bytes);
    return EXIT_OK;
}

const command command_export = {
    .name = "export",
    .summary = "Write a model as safetensors, in the Hugging Face layout",
    .details =
        "PATH is one checkpoint's folder, a lone file, a label, or a run, which stands for\n"
        "its latest. The ranks' shards are merged, and the model's config and tokenizer are\n"
        "written beside it. No file has its name before all are complete. It needs no daemon.\n"
        "\nExamples:\n"
        "  ckptctl export runs/gpt2 gpt2-final\n"
        "  ckptctl export runs/gan/best generator --key generator --dtype bfloat16\n",
    .operands = {OPERAND_PATH, {"OUT_DIR", "a folder to write to"}},
    .takes = TAKES_EXPORTING | TAKES_JSON,
    .run = run_export,
};
