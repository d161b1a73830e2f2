/* A store on the heap, for testing what is written against store.h without a disk. */
#ifndef CKPTD_STORE_MEMORY_H
#define CKPTD_STORE_MEMORY_H

#include "common/store/store.h"

/* An empty one. It borrows `location`. */
ckptd_code memory_store_create(const char *location, store *created, ckptd_error *error);

/* Its objects and writers must be closed. Clones in other stores live on. */
void memory_store_free(store old);

#endif
