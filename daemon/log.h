/* One line per event on standard error. */
#ifndef CKPTD_DAEMON_LOG_H
#define CKPTD_DAEMON_LOG_H

#include "proto/base/error.h"

typedef enum log_level { LOG_LEVEL_ERROR, LOG_LEVEL_WARNING, LOG_LEVEL_INFO } log_level;

/* Points standard error at a file, which starts afresh whenever it passes 1 MiB. */
ckptd_code log_to_file(const char *path, ckptd_error *error);

void log_line(log_level level, const char *format, ...) PRINTF_LIKE(2);

#endif
