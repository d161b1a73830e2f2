/* Allocation for a program that has nothing to save: when memory runs out, it says so and exits. */
#ifndef CKPTD_CLI_UI_ALLOC_H
#define CKPTD_CLI_UI_ALLOC_H

#include <stdarg.h>

#include "common/util/buffer.h"

/* Makes cJSON do the same, so that building a tree needs no checks. */
void alloc_init(void);

_Noreturn void alloc_fail(void);

/* Returns `pointer`, unless it is NULL. */
void *alloc_check(void *pointer);

/* A string to free(). */
__attribute__((format(printf, 1, 0))) char *alloc_vformat(const char *format, va_list values);

/* The text of a buffer, even of one that is empty. The buffer still owns it. */
char *alloc_text(buffer *text);

#define alloc_push(array, value)         \
    do {                                 \
        if (!array_push(array, value)) { \
            alloc_fail();                \
        }                                \
    } while (0)

#endif
