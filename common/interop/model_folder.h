/* The files that lie beside the weights in a model's folder, and how a checkpoint holds them. An
 * import and an export must agree on both. */
#ifndef CKPTD_INTEROP_MODEL_FOLDER_H
#define CKPTD_INTEROP_MODEL_FOLDER_H

#include "common/util/buffer.h"

#define MODEL_FOLDER_CONFIG "config.json"
#define MODEL_FOLDER_ADAPTER_CONFIG "adapter_config.json"

/* The names of the configurations and then of the tokenizer's files; NULL past the last. These are
 * held as side files. */
const char *model_folder_side_file(size_t index);

/* Whether a path in the folder is one of the tokenizer's or the processor's. */
bool model_folder_is_tokenizer_file(const char *path);

/* Side files are few, small, and have no folders, so any other file is an attachment: an opaque
 * entry called "%files/PATH". In PATH, "%", control characters and broken UTF-8 are spelled %XX,
 * and a final "/" stands for an empty folder. */
#define MODEL_FOLDER_ATTACHMENT_PREFIX "%files/"

/* The entry's name for a path below the folder, and the reverse, which does not check the path.
 * Both return NULL if memory ran out. */
char *model_folder_attachment_name(arena *memory, const char *path);
char *model_folder_attachment_path(arena *memory, const char *entry_name);

#endif
