/* Listings, for those who have chosen the checkpoints themselves. */
#ifndef CKPTD_LIB_API_LIST_H
#define CKPTD_LIB_API_LIST_H

#include "common/reader/source.h"

/* Those of `items` that are still there. */
ckptd_code list_make(const source *from, const catalog *items, ckptd_listing **listing,
                     ckptd_error *error);

#endif
