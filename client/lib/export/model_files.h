/* The files that an export puts beside the weights: the model's configs and its tokenizer, or all
 * that save_pretrained wrote there. */
#ifndef CKPTD_LIB_EXPORT_MODEL_FILES_H
#define CKPTD_LIB_EXPORT_MODEL_FILES_H

#include "client/lib/export/models.h"
#include "client/lib/export/output.h"

typedef struct model_file {
    const char *path; /* in the checkpoint */
    const char *name; /* in the export */
} model_file;

/* It borrows from the reader. The caller frees `items`, whatever the result of a call. */
typedef ARRAY(model_file) model_files;

/* Also sets out->is_adapter, and adds the names to out->expected. */
ckptd_code model_files_announce(const ckptd_reader *reader, const choice *chosen,
                                model_files *found, output *out, ckptd_error *error);

/* If the options have a dtype, the config is made to name it. */
ckptd_code model_files_write(ckptd_reader *reader, const model_files *found,
                             const ckptd_export_options *options, const output *out,
                             ckptd_error *error);

#endif
