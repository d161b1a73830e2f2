/* Reading the tensors of a torch.save file that are views of a storage. */
#ifndef CKPTD_READER_VIEWS_H
#define CKPTD_READER_VIEWS_H

#include "common/reader/fetch.h"

/* Fills those of the tensors that are views, which fetch_tensors has checked and passed over. The
 * part of the storage that each one spans goes through host memory. */
ckptd_code views_fetch(const read_pool_input *from, const device_upload *upload,
                       const ckptd_tensor *tensors, size_t count, fetch_counters *counters,
                       ckptd_error *error);

#endif
