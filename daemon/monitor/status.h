/* The reply to {"op":"status"}. */
#ifndef CKPTD_DAEMON_MONITOR_STATUS_H
#define CKPTD_DAEMON_MONITOR_STATUS_H

#include "common/util/json.h"
#include "daemon/server.h"

/* Adds the fields that say which daemon this is. */
void status_identify(const server *self, json_out *out);

/* Adds those, and all the rest. */
void status_describe(const server *self, bool with_history, json_out *out);

/* Null for a negative one. */
void status_add_step(json_out *out, cJSON *parent, const char *key, int64_t step);

#endif
