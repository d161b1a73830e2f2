/* Observes the sessions, and writes what an operator wants to know to the log. */
#ifndef CKPTD_DAEMON_MONITOR_SESSION_LOG_H
#define CKPTD_DAEMON_MONITOR_SESSION_LOG_H

#include "daemon/session/session.h"

void session_log_observe(const session_event *event);

#endif
