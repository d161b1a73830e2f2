/* Checking every byte of a checkpoint's packs. Loading its index has checked the rest. */
#ifndef CKPTD_READER_VERIFY_H
#define CKPTD_READER_VERIFY_H

#include "common/reader/read_pool.h"

/* It goes on past a damaged pack, so that the error names them all. */
ckptd_code verify_packs(const read_pool_input *from, ckptd_error *error);

#endif
