#include "client/lib/export/pretrained.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "common/interop/model_folder.h"
#include "common/reader/reader.h"

static const char *const model_weights[] = {
    "model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors", "pytorch_model.bin",
    "pytorch_model-[0-9]*-of-[0-9]*.bin", NULL};
static const char *const adapter_weights[] = {"adapter_model.safetensors", "adapter_model.bin",
                                              NULL};

/* What the Trainer, Accelerate, DeepSpeed and DCP add to a model's files, and other tensors. */
static const char *const training_state[] = {".*",
                                             "trainer_state.json",
                                             "optimizer*",
                                             "latest",
                                             "zero_to_fp32.py",
                                             "*.safetensors",
                                             "*.pt",
                                             "*.pth",
                                             "*.bin",
                                             "*.pkl",
                                             "*.ckpt",
                                             "*.distcp",
                                             NULL};

static const char *last_part(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash != NULL ? slash + 1 : path;
}

static bool has_name(const char *path, const char *const *patterns)
{
    for (; *patterns != NULL; patterns++) {
        if (fnmatch(*patterns, last_part(path), 0) == 0) {
            return true;
        }
    }
    return false;
}

bool pretrained_is_adapter(const char *weights_path)
{
    return has_name(weights_path, adapter_weights);
}

bool pretrained_is_weights(const ckptd_reader *reader, const char *path)
{
    const bool is_adapter = pretrained_is_adapter(path);
    if (!is_adapter && !has_name(path, model_weights)) {
        return false;
    }
    char config[CKPTD_MAX_PATH_BYTES + sizeof MODEL_FOLDER_ADAPTER_CONFIG];
    snprintf(config, sizeof config, "%.*s%s", (int)(last_part(path) - path), path,
             is_adapter ? MODEL_FOLDER_ADAPTER_CONFIG : MODEL_FOLDER_CONFIG);
    return checkpoint_index_find_file(&reader->current.index, config) != NULL;
}

/* A model in a subfolder, such as a second adapter, is a part of this one. */
const char *pretrained_exported_name(const ckptd_reader *reader, const char *weights_path,
                                     const char *path, ckptd_format format)
{
    const size_t folder_length = (size_t)(last_part(weights_path) - weights_path);
    if (strncmp(path, weights_path, folder_length) != 0) {
        return NULL;
    }
    const char *name = path + folder_length;
    if (strchr(name, '/') != NULL && pretrained_is_weights(reader, path)) {
        return name;
    }
    const bool is_old_index = fnmatch("*.index.json", name, FNM_PATHNAME) == 0;
    if (format != CKPTD_NO_FORMAT || is_old_index || has_name(name, training_state)) {
        return NULL;
    }
    return name;
}
