/* When the file of --metrics-file is written: every few seconds, and sooner after news. */
#ifndef CKPTD_DAEMON_MONITOR_METRICS_EXPORT_H
#define CKPTD_DAEMON_MONITOR_METRICS_EXPORT_H

#include "daemon/monitor/daemon_view.h"
#include "daemon/monitor/metrics_file.h"

/* Zeroed, it writes nothing. */
typedef struct metrics_export {
    metrics_file *file; /* owned */
    const daemon_view *view;
    uint64_t written_ms;
    uint64_t written_version; /* the recorder's at that time */
} metrics_export;

/* Writes the file a first time. An empty path is for none. */
ckptd_code metrics_export_start(metrics_export *self, const char *path, const daemon_view *view,
                                ckptd_error *error);

void metrics_export_tick(metrics_export *self, uint64_t now_ms);

/* Removes the file. */
void metrics_export_stop(metrics_export *self);

#endif
