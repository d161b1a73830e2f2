/* Calling the user's hooks, any of which may be missing. */
#ifndef CKPTD_UTIL_HOOKS_H
#define CKPTD_UTIL_HOOKS_H

#include "common/util/error.h"

/* How a warning starts if it stands for a failure that no call will return. */
#define HOOKS_EARLIER_FAILURE "an earlier save failed"

/* How often a wait looks at the `interrupted` hook. */
#define HOOKS_POLL_MS 50

void hooks_warn(const ckptd_hooks *hooks, const char *format, ...) PRINTF_LIKE(2);

/* CKPTD_ERR_INTERRUPTED if the user wants the call to end. */
ckptd_code hooks_check(const ckptd_hooks *hooks, ckptd_error *error);

#endif
