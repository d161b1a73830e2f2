#include "common/util/hooks.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/util/text.h"

void hooks_warn(const ckptd_hooks *hooks, const char *format, ...)
{
    char message[2 * CKPTD_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    text_repair_utf8(message);
    if (hooks->warn != NULL) {
        hooks->warn(hooks->user, message);
    } else {
        fprintf(stderr, "ckptd: warning: %s\n", message);
    }
}

ckptd_code hooks_check(const ckptd_hooks *hooks, ckptd_error *error)
{
    if (hooks->interrupted != NULL && hooks->interrupted(hooks->user)) {
        return error_set(error, CKPTD_ERR_INTERRUPTED, "interrupted");
    }
    return CKPTD_OK;
}
