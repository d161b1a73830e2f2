/* ckptctl import.
 *
 * It checks every header of the model, lists the other files of its folder, and describes them all
 * as one save. The library then calls read_tensor for their bytes, which go straight into the slot.
 *
 * A source that is damaged, or a run that is in use, is refused before the run is opened. A file
 * that changes while it is read fails the save, and nothing is committed. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/checkpoint/extra_files.h"
#include "client/cli/checkpoint/safetensors_model.h"
#include "client/cli/checkpoint/select.h"
#include "client/cli/checkpoint/state_tree.h"
#include "client/cli/commands/commands.h"
#include "client/cli/node/client.h"
#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/progress.h"
#include "client/lib/internal/internal.h"
#include "common/interop/model_folder.h"

typedef struct import_job {
    safetensors_model source;
    state_tree state;
    ckptd_tensor *tensors; /* the model's, the attachments, tied names, and two opaque entries */
    size_t count;
    uint64_t raw_bytes;
    extra_files extras;
    uint64_t total_bytes; /* with the attachments */
    const char *socket_path;
    uint64_t read_bytes;
    bool is_staged;
} import_job;

static ckptd_tensor *add_tensor(import_job *job, const char *name)
{
    ckptd_tensor *tensor = &job->tensors[job->count++];
    *tensor = CKPTD_TENSOR_INIT;
    tensor->name = name;
    return tensor;
}

static void add_opaque(import_job *job, const char *name, void *data, uint64_t size_bytes)
{
    ckptd_tensor *entry = add_tensor(job, name);
    entry->ndim = 1;
    entry->shape = &entry->size_bytes;
    entry->data = data;
    entry->size_bytes = size_bytes;
}

static ckptd_code list_tensors(import_job *job, const char *key, ckptd_error *error)
{
    safetensors_model *source = &job->source;
    const size_t attached = job->extras.attachments.count;
    TRY(state_tree_begin(&job->state, key, error));
    job->tensors = alloc_check(
        calloc(source->tensors.count + attached + source->ties.count + 2, sizeof *job->tensors));
    for (size_t i = 0; i < source->tensors.count; i++) {
        const safetensors_item *item = source->tensors.items[i].item;
        ckptd_tensor *tensor = add_tensor(job, state_tree_add(&job->state, item->name));
        tensor->dtype = item->dtype;
        tensor->ndim = item->ndim;
        tensor->shape = item->shape;
        tensor->size_bytes = item->size_bytes;
        job->raw_bytes += item->size_bytes;
    }
    job->total_bytes = job->raw_bytes;
    for (size_t i = 0; i < attached; i++) {
        const attachment *each = &job->extras.attachments.items[i];
        add_opaque(job, alloc_check(model_folder_attachment_name(&source->memory, each->path)),
                   NULL, each->source.size_bytes);
        job->total_bytes += each->source.size_bytes;
    }
    for (size_t i = 0; i < source->ties.count; i++) {
        const safetensors_model_tie *tie = &source->ties.items[i];
        add_tensor(job, state_tree_add(&job->state, tie->name))->alias_of =
            job->tensors[tie->target].name;
    }
    TRY(state_tree_finish(&job->state, error));
    add_opaque(job, STATE_TREE_RECORDS_NAME, job->state.records.data, job->state.records.size);
    add_opaque(job, STATE_TREE_STRUCTURE_NAME, job->state.structure.data,
               job->state.structure.size);
    return CKPTD_OK;
}

static ckptd_code read_tensor(void *user, size_t index, uint64_t offset, void *target,
                              uint64_t size_bytes, ckptd_error *error)
{
    import_job *job = user;
    const size_t weight_count = job->source.tensors.count;
    if (index >= weight_count + job->extras.attachments.count) {
        memcpy(target, (const char *)job->tensors[index].data + offset, size_bytes);
        return CKPTD_OK;
    }
    progress_update(job->read_bytes, job->total_bytes);
    job->read_bytes += size_bytes;
    if (index < weight_count) {
        return safetensors_model_read(&job->source, index, offset, target, size_bytes, error);
    }
    if (size_bytes == 0) {
        return CKPTD_OK;
    }
    return extra_files_read(&job->extras, index - weight_count, offset, target, size_bytes, error);
}

/* The library polls this while it waits. Only the daemon knows how far the writing is. */
static int show_writing(void *user)
{
    enum { TIMEOUT_MS = 200 };
    const import_job *job = user;
    cJSON *status = NULL;
    ckptd_error ignored;
    if (!job->is_staged || !progress_is_due() ||
        client_query_status(job->socket_path, TIMEOUT_MS, &status, &ignored) != CKPTD_OK) {
        return 0;
    }
    for (const cJSON *run = field_first(status, "runs"); run != NULL; run = run->next) {
        const cJSON *writing = field(run, "writing");
        if (field_count(run, "pid") == (uint64_t)getpid() &&
            field_is_number(writing, "done_bytes")) {
            progress_update(field_count(writing, "done_bytes"), job->total_bytes);
        }
    }
    cJSON_Delete(status);
    return 0;
}

/* The import becomes the run's latest, so a job would resume from it and not from its own. */
static ckptd_code check_unused(const char *run, ckptd_error *error)
{
    ckptd_listing *listing = NULL;
    const ckptd_code code = ckptd_list(run, &listing, error);
    const size_t count = ckptd_listing_count(listing);
    ckptd_listing_free(listing);
    if (count > 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "%s has %zu checkpoint%s already, and a job would then resume from the "
                         "import instead: name a new run, or pass --force",
                         run, count, output_plural(count));
    }
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

static ckptd_code save(import_job *job, const arguments *args, ckptd_error *error)
{
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.hooks = (ckptd_hooks){.warn = output_warning, .interrupted = show_writing, .user = job};
    options.socket_path = job->socket_path = args->socket_path;
    ckptd *handle = NULL;
    TRY(ckptd_open(args->second_path, &options, &handle, error));
    ckptd_save_options saving = CKPTD_SAVE_OPTIONS_INIT;
    saving.name = args->name;
    saving.files = job->extras.files;
    saving.file_count = job->extras.file_count;
    const save_supplier supplier = {read_tensor, job};
    progress_begin(job->total_bytes, "reading");
    const ckptd_code code = save_supplied(handle, args->step, job->tensors, job->count, &saving,
                                          &supplier, NULL, error);
    job->is_staged = true;
    progress_begin(job->total_bytes, "writing");
    const ckptd_code closed = ckptd_close(handle, code == CKPTD_OK ? error : NULL);
    progress_end();
    return code != CKPTD_OK ? code : closed;
}

static ckptd_code import_model(import_job *job, const arguments *args, ckptd_error *error)
{
    TRY(safetensors_model_open(args->path, &job->source, error));
    TRY(extra_files_gather(&job->source, &job->extras, error));
    TRY(list_tensors(job, args->key != NULL ? args->key : "model", error));
    if (!args->force) {
        TRY(check_unused(args->second_path, error));
    }
    return save(job, args, error);
}

static void print_text(const import_job *job, const arguments *args)
{
    const size_t count = job->state.count;
    printf("imported %zu tensor%s, %s, from ", count, output_plural(count),
           text_size(job->raw_bytes).text);
    escape_print(stdout, job->source.path);
    printf(" as step %" PRId64 " of ", args->step);
    escape_print(stdout, args->second_path);
    for (size_t i = 0; i < job->extras.file_count; i++) {
        fputs(i == 0 ? "\nside files: " : ", ", stdout);
        escape_print(stdout, job->extras.files[i].name);
    }
    for (size_t i = 0; i < job->extras.attachments.count; i++) {
        fputs(i == 0 ? "\nkept for an export: " : ", ", stdout);
        escape_print(stdout, job->extras.attachments.items[i].path);
    }
    putchar('\n');
}

static void print_json(const import_job *job, const arguments *args)
{
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddTrueToObject(reply, "ok");
    cJSON_AddStringToObject(reply, "source", job->source.path);
    output_add_count(reply, "step", (uint64_t)args->step);
    output_add_count(reply, "tensor_count", job->state.count);
    output_add_count(reply, "raw_bytes", job->raw_bytes);
    cJSON *files = cJSON_AddArrayToObject(reply, "files");
    for (size_t i = 0; i < job->extras.file_count; i++) {
        cJSON_AddItemToArray(files, cJSON_CreateString(job->extras.files[i].name));
    }
    cJSON *attached = cJSON_AddArrayToObject(reply, "attachments");
    for (size_t i = 0; i < job->extras.attachments.count; i++) {
        cJSON_AddItemToArray(attached, cJSON_CreateString(job->extras.attachments.items[i].path));
    }
    output_json(reply);
}

static exit_status run_import(const arguments *args)
{
    import_job job = {0};
    ckptd_error error;
    const ckptd_code code = import_model(&job, args, &error);
    if (code == CKPTD_OK) {
        (args->json ? print_json : print_text)(&job, args);
    }
    free(job.tensors);
    state_tree_free(&job.state);
    extra_files_free(&job.extras);
    safetensors_model_close(&job.source);
    return code == CKPTD_OK ? EXIT_OK : output_failure(args->json, &error);
}

const command command_import = {
    .name = "import",
    .summary = "Make a checkpoint from safetensors",
    .details =
        "FILE is a safetensors file, the index of a sharded model, or a folder with either.\n"
        "The model's config and tokenizer come along, and of a folder the other files too, so\n"
        "that an export writes them again. RUN is created if need be. It finds or starts a\n"
        "daemon, and returns once the checkpoint is durable.\n"
        "\nExamples:\n"
        "  ckptctl import gpt2 runs/gpt2 --step 0\n"
        "  ckptctl import vae.safetensors runs/vae --step 0 --key vae\n",
    .operands = {{"FILE", "a safetensors file or folder"}, {"RUN", "a run directory"}},
    .takes = TAKES_IMPORTING | TAKES_SOCKET | TAKES_JSON,
    .run = run_import,
};
