/* ckptctl import */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/checkpoint/extra_files.h"
#include "client/cli/checkpoint/safetensors_model.h"
#include "client/cli/checkpoint/select.h"
#include "client/cli/checkpoint/state_tree.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/progress.h"
#include "client/lib/api/save.h"
#include "common/interop/model_folder.h"

typedef struct import_job {
    bundle source;
    tree state;
    ckptd_tensor *tensors; /* the model's, the attachments, tied names, and two opaque entries */
    size_t count;
    uint64_t raw_bytes;
    extras beside;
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

static ckptd_code describe(import_job *job, const char *key, ckptd_error *error)
{
    bundle *source = &job->source;
    const size_t attached = job->beside.attachments.count;
    TRY(state_tree_begin(&job->state, key, error));
    job->tensors = output_allocated(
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
        const attachment *each = &job->beside.attachments.items[i];
        add_opaque(job, output_allocated(model_folder_attachment_name(&source->memory, each->path)),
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

static ckptd_code supply(void *user, size_t index, uint64_t offset, void *target,
                         uint64_t size_bytes, ckptd_error *error)
{
    import_job *job = user;
    const size_t weight_count = job->source.tensors.count;
    if (index >= weight_count + job->beside.attachments.count) {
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
    return extra_files_read(&job->beside, index - weight_count, offset, target, size_bytes, error);
}

/* The library polls this while it waits. Only the daemon knows how far the writing is. */
static int show_writing(void *user)
{
    enum { PATIENCE_MS = 200 };
    const import_job *job = user;
    char *reply = NULL;
    if (!job->is_staged || !progress_is_due() ||
        ckptd_query(job->socket_path, "{\"op\":\"status\"}", PATIENCE_MS, &reply, NULL) !=
            CKPTD_OK) {
        return 0;
    }
    cJSON *status = cJSON_Parse(reply);
    const cJSON *runs = cJSON_GetObjectItem(status, "runs");
    for (const cJSON *run = runs != NULL ? runs->child : NULL; run != NULL; run = run->next) {
        const cJSON *done = cJSON_GetObjectItem(cJSON_GetObjectItem(run, "writing"), "done_bytes");
        if (cJSON_GetNumberValue(cJSON_GetObjectItem(run, "pid")) == getpid() &&
            cJSON_GetNumberValue(done) >= 0) {
            progress_update((uint64_t)cJSON_GetNumberValue(done), job->total_bytes);
        }
    }
    cJSON_Delete(status);
    free(reply);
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

static ckptd_code save(import_job *job, const arguments *given, ckptd_error *error)
{
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.hooks = (ckptd_hooks){.warn = output_warning, .interrupted = show_writing, .user = job};
    options.socket_path = job->socket_path = given->socket_path;
    ckptd *handle = NULL;
    TRY(ckptd_open(given->second_path, &options, &handle, error));
    ckptd_save_options saving = CKPTD_SAVE_OPTIONS_INIT;
    saving.files = job->beside.files;
    saving.file_count = job->beside.file_count;
    const save_supplier supplier = {supply, job};
    progress_begin(job->total_bytes, "reading");
    const ckptd_code code = save_supplied(handle, given->step, job->tensors, job->count, &saving,
                                          &supplier, NULL, error);
    job->is_staged = true;
    progress_begin(job->total_bytes, "writing");
    const ckptd_code closed = ckptd_close(handle, code == CKPTD_OK ? error : NULL);
    progress_end();
    return code != CKPTD_OK ? code : closed;
}

static ckptd_code perform(import_job *job, const arguments *given, ckptd_error *error)
{
    TRY(safetensors_model_open(given->path, &job->source, error));
    TRY(extra_files_gather(&job->source, &job->beside, error));
    TRY(describe(job, given->key != NULL ? given->key : "model", error));
    if (!given->force) {
        TRY(check_unused(given->second_path, error));
    }
    return save(job, given, error);
}

static void print_text(const import_job *job, const arguments *given)
{
    const size_t count = job->state.count;
    printf("imported %zu tensor%s, %s, from ", count, output_plural(count),
           text_size(job->raw_bytes).text);
    output_text(stdout, job->source.path);
    printf(" as step %" PRId64 " of ", given->step);
    output_text(stdout, given->second_path);
    for (size_t i = 0; i < job->beside.file_count; i++) {
        printf("%s%s", i == 0 ? "\nside files: " : ", ", job->beside.files[i].name);
    }
    for (size_t i = 0; i < job->beside.attachments.count; i++) {
        fputs(i == 0 ? "\nkept for an export: " : ", ", stdout);
        output_text(stdout, job->beside.attachments.items[i].path);
    }
    putchar('\n');
}

static void print_json(const import_job *job, const arguments *given)
{
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddTrueToObject(reply, "ok");
    cJSON_AddStringToObject(reply, "source", job->source.path);
    output_add_count(reply, "step", (uint64_t)given->step);
    output_add_count(reply, "tensor_count", job->state.count);
    output_add_count(reply, "raw_bytes", job->raw_bytes);
    cJSON *files = cJSON_AddArrayToObject(reply, "files");
    for (size_t i = 0; i < job->beside.file_count; i++) {
        cJSON_AddItemToArray(files, cJSON_CreateString(job->beside.files[i].name));
    }
    cJSON *attached = cJSON_AddArrayToObject(reply, "attachments");
    for (size_t i = 0; i < job->beside.attachments.count; i++) {
        cJSON_AddItemToArray(attached, cJSON_CreateString(job->beside.attachments.items[i].path));
    }
    output_json(reply);
}

static exit_status run_import(const arguments *given)
{
    import_job job = {0};
    ckptd_error error;
    const ckptd_code code = perform(&job, given, &error);
    if (code == CKPTD_OK) {
        (given->json ? print_json : print_text)(&job, given);
    }
    free(job.tensors);
    state_tree_free(&job.state);
    extra_files_free(&job.beside);
    safetensors_model_close(&job.source);
    return code == CKPTD_OK ? EXIT_FINE : output_failure(given, &error);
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
