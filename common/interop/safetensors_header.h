/* Reading the header of a safetensors file: its length in eight bytes, then so much JSON. */
#ifndef CKPTD_INTEROP_SAFETENSORS_HEADER_H
#define CKPTD_INTEROP_SAFETENSORS_HEADER_H

#include "common/util/buffer.h"

#define SAFETENSORS_PREFIX_BYTES 8
#define SAFETENSORS_MAX_HEADER_BYTES 100000000 /* the format's own limit */

typedef struct safetensors_item {
    const char *name;
    ckptd_dtype dtype;
    uint32_t ndim;
    const uint64_t *shape;
    uint64_t offset; /* in the data, which follows the header */
    uint64_t size_bytes;
} safetensors_item;

typedef struct safetensors_pair {
    const char *key;
    const char *value;
} safetensors_pair;

typedef struct safetensors_header {
    ARRAY(safetensors_item) tensors; /* in the order of their data, which they cover exactly */
    ARRAY(safetensors_pair) metadata;
    arena memory;
} safetensors_header;

/* Checks the start of a file of that size, and gives the length of its JSON. `start` has the
 * file's first SAFETENSORS_PREFIX_BYTES + 1 bytes, or as many as there are. */
ckptd_code safetensors_measure_header(const unsigned char *start, uint64_t file_bytes,
                                      uint64_t *header_bytes, ckptd_error *error);

/* `data_bytes` follow the JSON in the file. On failure there is nothing to free. No error of
 * either function names the file. */
ckptd_code safetensors_parse_header(const char *text, size_t length, uint64_t data_bytes,
                                    safetensors_header *parsed, ckptd_error *error);
void safetensors_free_header(safetensors_header *parsed);

#endif
