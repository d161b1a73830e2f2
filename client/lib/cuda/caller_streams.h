/* The caller's side of a save or restore: which streams it uses, and whether they and its memory
 * are what it says. */
#ifndef CKPTD_LIB_CUDA_CALLER_STREAMS_H
#define CKPTD_LIB_CUDA_CALLER_STREAMS_H

#include "client/lib/cuda/runtime.h"

/* The default streams' handles mean another stream on each device, so the pair is the identity. */
typedef struct cuda_caller_stream {
    int device;
    cuda_stream stream;
    const char *name; /* of its first tensor, for errors */
} cuda_caller_stream;

/* Distinct streams, in order of first use. Start from zero. */
typedef struct cuda_caller_streams {
    cuda_caller_stream *items;
    size_t count;
} cuda_caller_streams;

/* Adds a tensor's stream, unless it is there already. Refuses a device that does not exist and a
 * stream that is being captured. `name` must outlive `callers`. */
ckptd_code cuda_caller_streams_add(cuda_caller_streams *callers, const char *name, int device,
                                   void *stream, ckptd_error *error);
void cuda_caller_streams_free(cuda_caller_streams *callers);

/* Refuses memory that is not the device's. CUDA would copy another device's memory without
 * complaint, but in the order of the wrong device's stream. */
ckptd_code cuda_check_memory(const cuda_api *api, const char *name, int device, const void *memory,
                             ckptd_error *error);

#endif
