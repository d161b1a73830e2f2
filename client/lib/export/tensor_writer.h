/* Moves tensors from a checkpoint to the end of a file, through a window of a fixed size. */
#ifndef CKPTD_LIB_EXPORT_TENSOR_WRITER_H
#define CKPTD_LIB_EXPORT_TENSOR_WRITER_H

#include "client/lib/export/weights.h"
#include "common/fs/file.h"

typedef struct tensor_writer tensor_writer;

/* NULL if memory ran out. It borrows the reader and the hooks. */
tensor_writer *tensor_writer_create(ckptd_reader *reader, const ckptd_hooks *hooks,
                                    uint64_t total_bytes);

/* Writes the weights one after another, from `offset` on. */
ckptd_code tensor_writer_write(tensor_writer *self, const weight *items, size_t count,
                               const file *to, uint64_t offset, ckptd_error *error);
void tensor_writer_free(tensor_writer *self);

#endif
