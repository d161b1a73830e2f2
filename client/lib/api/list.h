/* Listings, for those who have chosen the checkpoints themselves. */
#ifndef CKPTD_LIB_API_LIST_H
#define CKPTD_LIB_API_LIST_H

#include "common/reader/source.h"

/* Of `items`, which lie in `from`. On success the listing has taken `from` over, and closed it. */
ckptd_code list_make(source *from, catalog_item *const *items, size_t count,
                     ckptd_listing **listing, ckptd_error *error);

#endif
