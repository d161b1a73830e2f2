/* The daemon's state as Prometheus metrics. */
#ifndef CKPTD_DAEMON_MONITOR_METRICS_H
#define CKPTD_DAEMON_MONITOR_METRICS_H

#include "daemon/server.h"

void metrics_observe_stall(monitor *self, uint64_t stall_us);
void metrics_observe_time_to_durable(monitor *self, uint64_t duration_ms);

/* Appends the text, or sets out->failed. */
void metrics_write(const server *owner, buffer *out);

#endif
