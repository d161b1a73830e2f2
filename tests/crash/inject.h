/* Decides the fate of each wrapped call. */
#ifndef CKPTD_TESTS_CRASH_INJECT_H
#define CKPTD_TESTS_CRASH_INJECT_H

#include "tests/crash/control.h"

/* Declares the function that the linker's --wrap hides, and begins its replacement.
 * ckptd_wrap in tests/CMakeLists.txt finds it by this macro at the start of a line. */
#define WRAP(type, name, ...)        \
    type __real_##name(__VA_ARGS__); \
    type __wrap_##name(__VA_ARGS__); \
    type __wrap_##name(__VA_ARGS__)

/* True, with errno set, if this call on `fd` is to fail. It may also hang, or never return. */
bool inject(unsigned call, int fd);

/* How many of a read's or write's bytes to move. */
size_t inject_length(size_t size_bytes);

#endif
