/* The reply to {"op":"status"}. */
#ifndef CKPTD_DAEMON_MONITOR_STATUS_H
#define CKPTD_DAEMON_MONITOR_STATUS_H

#include "daemon/monitor/daemon_view.h"

/* Appends one line, or sets line->failed. */
void status_encode_reply(const daemon_view *view, bool with_history, buffer *line);

#endif
