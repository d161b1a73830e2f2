/* The further files of an imported folder, which an export writes out again. Each is an opaque
 * entry called "%files/PATH", since side files are few, small, and have no folders. In PATH, "%",
 * control characters and broken UTF-8 are spelled %XX, and a final "/" stands for an empty folder.
 */
#ifndef CKPTD_LIB_EXPORT_ATTACHMENTS_H
#define CKPTD_LIB_EXPORT_ATTACHMENTS_H

#include "client/lib/export/output.h"
#include "client/lib/export/tensor_writer.h"

/* The entry's name for a path below the folder. NULL if memory ran out. */
char *attachments_entry_name(arena *memory, const char *path);

/* Lists them under their paths in `found`, and tells the output, which is not open yet. A path that
 * would lead out of the folder is damage. */
ckptd_code attachments_announce(const ckptd_reader *reader, weights *found, output *out,
                                ckptd_error *error);

ckptd_code attachments_write(const weights *found, tensor_writer *writer, const output *out,
                             ckptd_error *error);

#endif
