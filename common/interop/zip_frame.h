/* The part of stock_frame.h that is particular to the zip of torch.save. */
#ifndef CKPTD_INTEROP_ZIP_FRAME_H
#define CKPTD_INTEROP_ZIP_FRAME_H

#include "common/interop/frame_state.h"

void zip_frame_before(stock_frame *self, const ckptd_tensor *tensor, buffer *out);
void zip_frame_after(stock_frame *self, const ckptd_tensor *tensor, uint32_t crc, buffer *out);
void zip_frame_tail(stock_frame *self, buffer *out);
stock_mark zip_frame_read_mark(const char *start);

#endif
