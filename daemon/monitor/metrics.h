/* The daemon's state as Prometheus metrics. */
#ifndef CKPTD_DAEMON_MONITOR_METRICS_H
#define CKPTD_DAEMON_MONITOR_METRICS_H

#include "daemon/monitor/daemon_view.h"

/* Appends the text, or sets out->failed. */
void metrics_write(const daemon_view *view, buffer *out);

#endif
