/* The part of stock_frame.h that is particular to safetensors, which has only a head. */
#ifndef CKPTD_INTEROP_SAFETENSORS_FRAME_H
#define CKPTD_INTEROP_SAFETENSORS_FRAME_H

#include "common/interop/frame_state.h"

/* That safetensors has each dtype, and that no tensor has larger elements than the one before it,
 * so that all are aligned. */
ckptd_code safetensors_frame_check(const stock_frame *self, ckptd_error *error);
ckptd_code safetensors_frame_check_head(size_t head_bytes, ckptd_error *error);

void safetensors_frame_head(stock_frame *self, buffer *out);
stock_mark safetensors_frame_read_mark(const char *start);

#endif
