/* A directory as a store. Its objects are the regular files in it. A symbolic link is never
 * followed, and anything else that has a key's name is an error to open, and is left alone. */
#ifndef CKPTD_STORE_POSIX_H
#define CKPTD_STORE_POSIX_H

#include "common/fs/folder.h"
#include "common/store/store.h"

/* It borrows the folder, which must stay open and in place while the store is in use. */
store posix_store(const folder *directory);

#endif
