/* One line per event on standard error: with its priority if that is the journal, else with the
 * time. */
#ifndef CKPTD_DAEMON_OS_LOG_H
#define CKPTD_DAEMON_OS_LOG_H

#include "common/util/error.h"

typedef enum log_level { LOG_LEVEL_ERROR, LOG_LEVEL_WARNING, LOG_LEVEL_INFO } log_level;

/* Points standard error at a file. Whenever that passes 1 MiB it replaces PATH.1. */
ckptd_code log_to_file(const char *path, ckptd_error *error);

/* From here on a thread does the writing, so a log that takes nothing holds nobody up. Lines past
 * a bound are then dropped, and counted in a later line. The process must not fork afterwards. */
ckptd_code log_start(ckptd_error *error);

/* Any thread may call it. */
void log_line(log_level level, const char *format, ...) PRINTF_LIKE(2);

/* Why the program is about to exit. A shell's user, and the library, get it without the time. */
void log_fatal(const char *message);

/* Waits until all lines are written, but for no more than a second. */
void log_flush(void);

#endif
