#include "common/interop/foreign_formats.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/format/names.h"
#include "common/fs/file.h"
#include "common/interop/lone_file.h"
#include "common/util/size.h"

typedef struct kind {
    const char *what;
    const char *remedy;
} kind;

#define IMPORT "`ckptctl import PATH RUN --step N`"
#define FROM_TORCH "`ckptd.from_torch(file, run, step)`"
#define SAVE_AGAIN ", and save that state with ckptd in another folder"

static const kind safetensors_file = {"a safetensors file", "convert it with " IMPORT};
static const kind safetensors_index = {"the index of a sharded safetensors model",
                                       "convert it with " IMPORT};
static const kind torch_file = {"a torch.save file", "convert it with " FROM_TORCH};
static const kind lightning_file = {
    "a Lightning checkpoint",
    "resume from it with `trainer.fit(ckpt_path=...)`, or convert it with " FROM_TORCH};
static const kind pointer_file = {"a Git LFS pointer, which stands in for a file not downloaded",
                                  "fetch the file with `git lfs pull`"};
static const kind model_folder = {"a Hugging Face model folder", "convert it with " IMPORT};
static const kind pickled_model_folder = {"a Hugging Face model folder with torch.save weights",
                                          "convert its .bin file with " FROM_TORCH};
static const kind trainer_folder = {
    "a checkpoint of the Transformers Trainer",
    "resume from it with `trainer.train(resume_from_checkpoint=...)`, or take its weights "
    "with " IMPORT};
static const kind accelerate_folder = {"an Accelerate checkpoint",
                                       "load it with `accelerator.load_state`" SAVE_AGAIN};
static const kind dcp_folder = {
    "a PyTorch DCP checkpoint",
    "load it with `dcp.load` and DCP's own FileSystemReader" SAVE_AGAIN};
static const kind deepspeed_folder = {"a DeepSpeed checkpoint",
                                      "load it with `engine.load_checkpoint`" SAVE_AGAIN};

typedef struct signature {
    const char *pattern;
    const kind *found; /* NULL if it is that of the file itself */
    bool is_whole;     /* the folder is that checkpoint, and does not only hold it */
} signature;

/* Names in a folder. The first that occurs decides. A Trainer's output_dir may have a final model
 * beside training_args.bin, which alone does not make it a checkpoint. */
static const signature signatures[] = {
    {"rng_state*.pth", &trainer_folder, true},
    {"scheduler.pt", &trainer_folder, true},
    {"random_states_[0-9]*.pkl", &accelerate_folder, true},
    {"*.distcp", &dcp_folder, true},
    {"zero_to_fp32.py", &deepspeed_folder, true},
    {"*_model_states.pt", &deepspeed_folder, true},
    {"checkpoint-[0-9]*", NULL, false},
    {"training_args.bin", &model_folder, false},
    {"model.safetensors*", &model_folder, true},
    {"model-[0-9]*-of-[0-9]*.safetensors", &model_folder, true},
    {"adapter_model.safetensors", &model_folder, true},
    {"diffusion_pytorch_model*.safetensors", &model_folder, true},
    {"pytorch_model*.bin", &pickled_model_folder, true},
    {"adapter_model.bin", &pickled_model_folder, true},
    {"*.ckpt", NULL, false},
    {"checkpoint_[0-9]*", NULL, false},
    {"global_step[0-9]*", NULL, false},
    {"*.safetensors", NULL, false},
    {"*.pt", NULL, false},
    {"*.pth", NULL, false},
};

typedef struct folder_scan {
    bool is_ours; /* a run, or one of its checkpoints */
    bool has_latest;
    const signature *first; /* of those that occur */
    char name[NAME_MAX + 1];
    bool is_lone_file; /* what has that name */
} folder_scan;

static bool matches(const char *pattern, const char *name)
{
    return fnmatch(pattern, name, FNM_PERIOD) == 0;
}

static const kind *file_kind(const char *path)
{
    static const char pointer[] = "version https://git-lfs";
    static const char old_torch_magic[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    char head[1024] = "";
    const size_t size = file_peek(path, head, sizeof head);
    if (memcmp(head, pointer, sizeof pointer - 1) == 0) {
        return &pointer_file;
    }
    if ((memcmp(head, "PK\3\4", 4) == 0 && memmem(head, size, "/data.pkl", 9) != NULL) ||
        (head[0] == '\x80' && memmem(head, 32, old_torch_magic, sizeof old_torch_magic - 1))) {
        return memmem(head, size, "pytorch-lightning_version", 25) ? &lightning_file : &torch_file;
    }
    if (memcmp(head + 4, "\0\0\0\0{", 5) == 0) {
        return &safetensors_file;
    }
    return fnmatch("*.safetensors.index.json", path, 0) == 0 ? &safetensors_index : NULL;
}

static void match_name(folder_scan *seen, const char *name, bool may_be_trainers)
{
    uint64_t commit = 0;
    int64_t step = 0;
    seen->is_ours |= strcmp(name, NAME_PENDING) == 0 || strcmp(name, NAME_RUN_ID) == 0 ||
                     strcmp(name, name_index(0).text) == 0 ||
                     name_parse_checkpoint(name, &commit, &step);
    seen->has_latest |= strcmp(name, "latest") == 0;
    for (const signature *each = signatures; each < signatures + COUNT_OF(signatures); each++) {
        const bool is_better = seen->first == NULL || each < seen->first ||
                               (each == seen->first && strverscmp(name, seen->name) > 0);
        if (is_better && (may_be_trainers || each->found != &trainer_folder) &&
            matches(each->pattern, name)) {
            seen->first = each;
            snprintf(seen->name, sizeof seen->name, "%s", name);
        }
    }
}

/* With save_only_model, only its name tells a Trainer's checkpoint from its output_dir. */
static bool is_named_by_trainer(const char *path)
{
    char real[PATH_MAX];
    ckptd_error ignored;
    return folder_resolve_path(path, real, &ignored) == CKPTD_OK &&
           matches("checkpoint-[0-9]*", strrchr(real, '/') + 1);
}

/* A loop of the user's own may write a scheduler.pt too. */
static folder_scan scan_folder(const char *path)
{
    folder_scan seen = {0};
    folder opened;
    folder_items names;
    ckptd_error ignored;
    if (folder_open(path, &opened, &ignored) != CKPTD_OK) {
        return seen;
    }
    const ckptd_code code = folder_list(&opened, &names, &ignored);
    folder_close(&opened);
    if (code != CKPTD_OK) {
        return seen;
    }
    bool may_be_trainers = is_named_by_trainer(path);
    for (size_t i = 0; i < names.count; i++) {
        may_be_trainers |= strcmp(names.items[i].name, "trainer_state.json") == 0;
    }
    for (size_t i = 0; i < names.count; i++) {
        match_name(&seen, names.items[i].name, may_be_trainers);
    }
    folder_items_free(&names);
    char inner[PATH_MAX + sizeof seen.name];
    snprintf(inner, sizeof inner, "%s/%s", path, seen.name);
    seen.is_lone_file = seen.first != NULL && lone_file_is_marked(inner);
    return seen;
}

/* What `path` itself is; NULL unless it is another tool's checkpoint. */
static const kind *identify(const char *path)
{
    struct stat status;
    ckptd_error ignored;
    if (path == NULL || folder_stat_path(path, &status, &ignored) != CKPTD_OK) {
        return NULL;
    }
    if (S_ISREG(status.st_mode)) {
        return file_kind(path);
    }
    const folder_scan seen = scan_folder(path);
    if (seen.is_ours || seen.first == NULL || seen.is_lone_file) {
        return NULL;
    }
    if (seen.first->found == &model_folder && is_named_by_trainer(path)) {
        return &trainer_folder;
    }
    if (seen.has_latest && matches("global_step[0-9]*", seen.name)) {
        return &deepspeed_folder;
    }
    return seen.first->is_whole ? seen.first->found : NULL;
}

ckptd_code foreign_formats_refuse(const char *path, ckptd_error *error)
{
    const kind *found = identify(path);
    if (found != NULL) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "%s is %s, and not a ckptd run or checkpoint: %s", path, found->what,
                         found->remedy);
    }
    return CKPTD_OK;
}

ckptd_code foreign_formats_refuse_import(const char *path, ckptd_error *error)
{
    const kind *found = identify(path);
    if (found == &trainer_folder) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "%s is %s with no safetensors weights: resume from it with "
                         "`trainer.train(resume_from_checkpoint=...)`",
                         path, found->what);
    }
    if (found != NULL && strstr(found->remedy, IMPORT) == NULL) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, "%s is %s, and not safetensors: %s", path,
                         found->what, found->remedy);
    }
    if (scan_folder(path).is_ours) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "%s is a ckptd run or checkpoint already, and holds no safetensors; "
                         "to go the other way, use `ckptctl export`",
                         path);
    }
    return CKPTD_OK;
}

bool foreign_formats_mention(const char *path, ckptd_error *error)
{
    const folder_scan seen = scan_folder(path);
    if (seen.first == NULL) {
        return false;
    }
    if (seen.is_lone_file) {
        error_format_suffix(error, ". It holds %s, " LONE_FILE_REFUSAL, seen.name);
        return true;
    }
    if (seen.first->found != NULL) {
        error_format_suffix(error, ". It is also %s, which ckptd does not read as it is: %s",
                            seen.first->found->what, seen.first->found->remedy);
        return true;
    }
    char inner[PATH_MAX + sizeof seen.name];
    snprintf(inner, sizeof inner, "%s/%s", path, seen.name);
    const kind *found = identify(inner);
    if (found != NULL) {
        error_format_suffix(error, ". It holds %s, %s, which ckptd does not read as it is: %s",
                            seen.name, found->what, found->remedy);
    }
    return found != NULL;
}

/* Made into a run, it would look empty to a restore, and to every later load by that path. */
ckptd_code foreign_formats_refuse_checkpoint(const folder *run, ckptd_error *error)
{
    struct stat status;
    ckptd_error ignored;
    if (folder_stat(run, name_index(0).text, &status, &ignored) != CKPTD_OK ||
        folder_stat(run, NAME_PENDING, &status, &ignored) == CKPTD_OK) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_INVALID,
                     "%s is one checkpoint, not a run; open the run that holds it and restore its "
                     "step, or load this path and save to another folder",
                     run->path);
}
