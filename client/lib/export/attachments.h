/* The further files of an imported folder, which an export writes out again.
 * common/interop/model_folder.h says how a checkpoint holds them. */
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
