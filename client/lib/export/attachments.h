/* The files that a checkpoint holds among its tensors, and an export writes out again: those of an
 * imported folder, as common/interop/model_folder.h describes, and of a Trainer's tokenizer. */
#ifndef CKPTD_LIB_EXPORT_ATTACHMENTS_H
#define CKPTD_LIB_EXPORT_ATTACHMENTS_H

#include "client/lib/export/output.h"
#include "client/lib/export/tensor_writer.h"

/* Lists them under their paths in `found`, and tells the output, which is not open yet. A path that
 * would lead out of the folder is damage. */
ckptd_code attachments_announce(const ckptd_reader *reader, weights *found, output *out,
                                ckptd_error *error);

ckptd_code attachments_write(const weights *found, tensor_writer *writer, const output *out,
                             ckptd_error *error);

#endif
