#include "common/util/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/util/text.h"

static const char *const code_names[] = {
    [CKPTD_OK] = "ok",
    [CKPTD_ERR_INVALID] = "invalid",
    [CKPTD_ERR_LIMIT] = "limit",
    [CKPTD_ERR_IO] = "io",
    [CKPTD_ERR_NO_SPACE] = "no_space",
    [CKPTD_ERR_NO_MEMORY] = "no_memory",
    [CKPTD_ERR_DENIED] = "denied",
    [CKPTD_ERR_EMPTY] = "empty",
    [CKPTD_ERR_NOT_FOUND] = "not_found",
    [CKPTD_ERR_DAMAGED] = "damaged",
    [CKPTD_ERR_UNSUPPORTED] = "unsupported",
    [CKPTD_ERR_MISMATCH] = "mismatch",
    [CKPTD_ERR_LOCKED] = "locked",
    [CKPTD_ERR_FENCED] = "fenced",
    [CKPTD_ERR_DAEMON] = "daemon",
    [CKPTD_ERR_PROTOCOL] = "protocol",
    [CKPTD_ERR_TIMEOUT] = "timeout",
    [CKPTD_ERR_INTERRUPTED] = "interrupted",
    [CKPTD_ERR_CUDA] = "cuda",
    [CKPTD_ERR_CLOSED] = "closed",
    [CKPTD_ERR_RANKS] = "ranks",
};

enum { CODE_COUNT = sizeof code_names / sizeof code_names[0] };

const char *ckptd_code_name(ckptd_code code)
{
    return (unsigned)code < CODE_COUNT ? code_names[code] : "unknown";
}

ckptd_code error_code_from_name(const char *name)
{
    for (unsigned code = 1; code < CODE_COUNT; code++) {
        if (strcmp(name, code_names[code]) == 0) {
            return (ckptd_code)code;
        }
    }
    return CKPTD_ERR_DAEMON;
}

static ckptd_code code_of_errno(int number)
{
    switch (number) {
    case ENOSPC:
    case EDQUOT:
        return CKPTD_ERR_NO_SPACE;
    case ENOMEM:
        return CKPTD_ERR_NO_MEMORY;
    case EACCES:
    case EPERM:
    case EROFS:
        return CKPTD_ERR_DENIED;
    case ENOENT:
    case ESTALE: /* another NFS client has removed it */
        return CKPTD_ERR_NOT_FOUND;
    default:
        return CKPTD_ERR_IO;
    }
}

/* Formats a message. One that is too long loses its middle, since the cause stands at the end. */
static void store(ckptd_error *error, const char *before, const char *format, va_list arguments,
                  const char *separator, const char *after)
{
    char middle[2 * CKPTD_MAX_NAME_BYTES + CKPTD_MESSAGE_BYTES];
    char whole[sizeof middle + 2 * (size_t)CKPTD_MESSAGE_BYTES];
    (void)vsnprintf(middle, sizeof middle, format, arguments);
    (void)snprintf(whole, sizeof whole, "%s%s%s%s", before, middle, separator, after);

    const size_t length = strlen(whole);
    if (length < sizeof error->message) {
        memcpy(error->message, whole, length + 1);
    } else {
        const int half = CKPTD_MESSAGE_BYTES / 2 - 4;
        (void)snprintf(error->message, sizeof error->message, "%.*s ... %.*s", half, whole, half,
                       whole + length - half);
    }
    text_repair_utf8(error->message);
}

void error_format(ckptd_error *error, ckptd_code code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    store(error, "", format, arguments, "", "");
    va_end(arguments);
    error->code = code;
}

void error_format_errno(ckptd_error *error, int number, const char *format, ...)
{
    char buffer[128];
    va_list arguments;
    va_start(arguments, format);
    store(error, "", format, arguments, ": ", strerror_r(number, buffer, sizeof buffer));
    va_end(arguments);
    error->code = code_of_errno(number);
}

void error_format_prefix(ckptd_error *error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    store(error, "", format, arguments, ": ", error->message);
    va_end(arguments);
}

void error_format_suffix(ckptd_error *error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    store(error, error->message, format, arguments, "", "");
    va_end(arguments);
}
