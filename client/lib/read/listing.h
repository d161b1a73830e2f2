/* Listings, for those who have chosen the checkpoints themselves. */
#ifndef CKPTD_READ_LISTING_H
#define CKPTD_READ_LISTING_H

#include "client/lib/read/source.h"

/* Those of `items` that are still there. */
ckptd_code listing_make(const source *from, const catalog *items, ckptd_listing **listing,
                        ckptd_error *error);

#endif
