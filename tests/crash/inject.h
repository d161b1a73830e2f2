/* Decides the fate of each wrapped call. */
#ifndef CKPTD_TESTS_CRASH_INJECT_H
#define CKPTD_TESTS_CRASH_INJECT_H

#include "tests/crash/wrapper.h"

/* True, with errno set, if this call on `fd` is to fail. It may also hang, or never return. */
bool inject(unsigned call, int fd);

/* How many of a read's or write's bytes to move. */
size_t inject_length(size_t size_bytes);

#endif
