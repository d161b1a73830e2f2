/* Replacing a function of the product through `ld --wrap`, and keeping track of which replacements
 * ran. A test whose wrapper is never called would pass without testing anything. */
#ifndef CKPTD_TESTS_CRASH_WRAPPER_H
#define CKPTD_TESTS_CRASH_WRAPPER_H

#include "tests/crash/control.h"

/* Declares the function that the linker hides, and begins its replacement. ckptd_wrap in
 * tests/CMakeLists.txt finds it by this macro at the start of a line. Its file must be compiled
 * with -finstrument-functions, or it never counts as having fired. */
#define WRAP(type, name, ...)                                                                 \
    type __real_##name(__VA_ARGS__);                                                          \
    type __wrap_##name(__VA_ARGS__);                                                          \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), __typeof__(__wrap_##name)), \
                   "not the type of " #name);                                                 \
    __attribute__((constructor)) static void register_##name(void)                            \
    {                                                                                         \
        wrapper_register(#name, (void *)__wrap_##name);                                       \
    }                                                                                         \
    type __wrap_##name(__VA_ARGS__)

void wrapper_register(const char *name, void *address);

/* Lists this program's wrappers in the control file. Call it once that is mapped. */
void wrapper_publish_all(void);

/* Complains unless each wrapper has fired, in the driver, a trainer or a daemon. */
bool wrapper_check_all_fired(void);

#endif
