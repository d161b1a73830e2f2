/* Key paths as an export compares them: "/" and "." both separate levels. */
#ifndef CKPTD_INTEROP_KEY_PATH_H
#define CKPTD_INTEROP_KEY_PATH_H

#include "common/util/buffer.h"

/* What follows `key` and a separator in `name`, or NULL if the name is not below the key. All is
 * below the empty key. */
const char *key_below(const char *key, const char *name);
bool key_equal(const char *a, const char *b);

/* These return NULL when memory runs out. */
char *key_join(arena *memory, const char *key, const char *rest);
/* With "." for each "/". With `unescape`, the %XX of a Python state's names are decoded too. */
char *key_dotted(arena *memory, const char *path, bool unescape);

#endif
