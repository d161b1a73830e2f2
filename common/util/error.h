/* A stable code, and a message that gains context on the way up. `error` is never NULL here. */
#ifndef CKPTD_UTIL_ERROR_H
#define CKPTD_UTIL_ERROR_H

#include "ckptd.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

void error_format(ckptd_error *error, ckptd_code code, const char *format, ...) PRINTF_LIKE(3);
void error_format_errno(ckptd_error *error, int number, const char *format, ...) PRINTF_LIKE(3);
void error_format_prefix(ckptd_error *error, const char *format, ...) PRINTF_LIKE(2);
void error_format_suffix(ckptd_error *error, const char *format, ...) PRINTF_LIKE(2);

/* The code of an error that has been set. It tells the compiler and the analyser, which do not
 * follow variadic calls, that this is never CKPTD_OK. */
#define error_code(error) ((error)->code != CKPTD_OK ? (error)->code : CKPTD_ERR_INVALID)

/* Each evaluates to the error's code, so that `return error_set(...)` works. */
#define error_set(error, code, ...) (error_format(error, code, __VA_ARGS__), error_code(error))
/* "<message>: <text of errno `number`>", with the code that fits the number. */
#define error_errno(error, number, ...) \
    (error_format_errno(error, number, __VA_ARGS__), error_code(error))
/* "<context>: <message so far>" */
#define error_prefix(error, ...) (error_format_prefix(error, __VA_ARGS__), error_code(error))
/* "<message so far><more>" */
#define error_suffix(error, ...) (error_format_suffix(error, __VA_ARGS__), error_code(error))
#define error_no_memory(error) error_set(error, CKPTD_ERR_NO_MEMORY, "out of memory")

/* Returns from the calling function if `call` fails. Only for functions with nothing to undo. */
#define TRY(call)                            \
    do {                                     \
        const ckptd_code try_code_ = (call); \
        if (try_code_ != CKPTD_OK) {         \
            return try_code_;                \
        }                                    \
    } while (0)

/* The inverse of ckptd_code_name; CKPTD_ERR_DAEMON for a name that this release does not know. */
ckptd_code error_code_from_name(const char *name);

#endif
