/* Reading and spoiling the files of a test's own checkpoints. */
#ifndef CKPTD_TESTS_SUPPORT_C_TAMPER_H
#define CKPTD_TESTS_SUPPORT_C_TAMPER_H

#include <sys/types.h>

#include "common/util/buffer.h"

/* The caller frees the buffer, whose data is never NULL. */
buffer tamper_read(const char *path);
void tamper_write(const char *path, const void *data, size_t size);
bool tamper_holds(const char *path, const char *words);

/* As `rm -r` would. */
void tamper_remove(const char *path);

void tamper_flip(const char *path, off_t offset);

/* Replaces the first `old`, which must be there, in a manifest or an index, and seals the file
 * anew, so that only the change itself can be found wrong. */
void tamper_edit(const char *path, const char *old, const char *replacement);

#endif
