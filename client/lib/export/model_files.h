/* The side files that go beside a model's weights: its configuration and its tokenizer. */
#ifndef CKPTD_LIB_EXPORT_MODEL_FILES_H
#define CKPTD_LIB_EXPORT_MODEL_FILES_H

#include "client/lib/export/models.h"
#include "client/lib/export/output.h"

/* Tells the output, which is not open yet, which files will come, and whether it is an adapter. */
ckptd_code model_files_announce(const ckptd_reader *reader, const choice *chosen, output *out,
                                ckptd_error *error);

/* Unless `dtype` is 0, config.json is made to name it. */
ckptd_code model_files_write(ckptd_reader *reader, const choice *chosen, ckptd_dtype dtype,
                             const output *out, ckptd_error *error);

#endif
