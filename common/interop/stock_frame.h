/* The bytes of a stock file that are not tensor data. A file is made in one pass:
 *
 *     head, then for each tensor that is no alias: before, its data, after; and then the tail
 *
 * A lone file also has room for its index, which the pass fills with spaces. The file's start says
 * where that room is, and marks the file as ckptd's. */
#ifndef CKPTD_INTEROP_STOCK_FRAME_H
#define CKPTD_INTEROP_STOCK_FRAME_H

#include "common/interop/frame_state.h"

/* Checks what the format demands of the tensors, and readies the frame for a pass. */
ckptd_code stock_frame_measure(stock_frame *self, ckptd_error *error);

/* Each appends to `out`, or sets out->failed. `crc` is the CRC-32 of the data, for a zip. */
void stock_frame_head(stock_frame *self, buffer *out);
void stock_frame_before(stock_frame *self, const ckptd_tensor *tensor, buffer *out);
void stock_frame_after(stock_frame *self, const ckptd_tensor *tensor, uint32_t crc, buffer *out);
void stock_frame_tail(stock_frame *self, buffer *out);

/* Appends an index as it lies in its room. */
void stock_frame_encode_index(ckptd_format format, const char *index, buffer *out);

void stock_frame_free(stock_frame *self);

/* ---- Reading a lone file ---- */

/* `start` has the file's first STOCK_FRAME_MARK_BYTES, and zeros if it is shorter. */
stock_mark stock_frame_read_mark(const char *start);

/* Appends the index that its room holds. */
ckptd_code stock_frame_decode_index(ckptd_format format, const char *room, size_t room_bytes,
                                    buffer *index, ckptd_error *error);

#endif
