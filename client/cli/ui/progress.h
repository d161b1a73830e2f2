/* One line of progress on standard error, if that is a terminal and this is its foreground job.
 * Otherwise nothing is printed. Only the main thread calls these. */
#ifndef CKPTD_CLI_UI_PROGRESS_H
#define CKPTD_CLI_UI_PROGRESS_H

#include <stdbool.h>

#include "common/util/error.h"

/* Starts a task, in place of any other. With a total of 0, only its title shows. */
void progress_begin(uint64_t total_bytes, const char *format, ...) PRINTF_LIKE(2);

/* These redraw the line, but not more often than the eye can follow. */
void progress_update(uint64_t done_bytes, uint64_t total_bytes);
void progress_advance(uint64_t size_bytes);
void progress_hook(void *user, uint64_t done_bytes, uint64_t total_bytes);

/* Whether an update would be drawn now. */
bool progress_is_due(void);

/* Erases the line until the next update, so that something else can be printed. */
void progress_hide(void);
void progress_end(void);

#endif
