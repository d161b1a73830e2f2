/* What an import takes from a model's folder besides the weights. Every file is either listed here,
 * or named on standard error with the reason why it is left out. */
#ifndef CKPTD_CLI_CHECKPOINT_EXTRA_FILES_H
#define CKPTD_CLI_CHECKPOINT_EXTRA_FILES_H

#include "client/cli/checkpoint/safetensors_model.h"

typedef struct attachment {
    const char *path;  /* below the folder */
    input_file source; /* closed, but for the one that is being read */
} attachment;

/* Zeroed, it is empty. Its text lasts as long as the model. */
typedef struct extra_files {
    ckptd_file files[CKPTD_MAX_FILES]; /* the configs and the tokenizer, as side files */
    size_t file_count;
    uint64_t file_bytes;
    ARRAY(attachment) attachments; /* all the rest */
    attachment *reading;
} extra_files;

/* Where one file was named, its folder may hold anything, so only the configs and the tokenizer are
 * taken. Whatever the result, extra_files_free must follow. */
ckptd_code extra_files_gather(safetensors_model *source, extra_files *extras, ckptd_error *error);

/* Reads a part of attachment number `index`. */
ckptd_code extra_files_read(extra_files *extras, size_t index, uint64_t offset, void *target,
                            uint64_t size_bytes, ckptd_error *error);

void extra_files_free(extra_files *extras);

#endif
