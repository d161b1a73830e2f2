/* A file that is replaced whole, again and again, on a thread of its own. */
#ifndef CKPTD_DAEMON_MONITOR_METRICS_FILE_H
#define CKPTD_DAEMON_MONITOR_METRICS_FILE_H

#include "common/util/buffer.h"

typedef struct metrics_file metrics_file;

ckptd_code metrics_file_open(const char *path, metrics_file **opened, ckptd_error *error);

/* Takes the text, and leaves it empty. It never blocks: if the disk is slow, only the newest text
 * is written. Failures are logged. */
void metrics_file_replace(metrics_file *self, buffer *text);

/* Removes the file. It waits a second at most, and then leaves the thread to the process's end. */
void metrics_file_close(metrics_file *self);

#endif
