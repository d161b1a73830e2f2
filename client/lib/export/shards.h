/* The safetensors files of an export, and the index that lists them if there are several. */
#ifndef CKPTD_LIB_EXPORT_SHARDS_H
#define CKPTD_LIB_EXPORT_SHARDS_H

#include "client/lib/export/output.h"
#include "client/lib/export/tensor_writer.h"

/* It reorders the weights within each file. */
ckptd_code shards_write(weights *gathered, uint64_t max_shard_bytes, tensor_writer *writer,
                        const output *out, ckptd_error *error);

#endif
