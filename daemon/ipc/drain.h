/* {"op":"drain"}: the one request whose reply may have to wait. */
#ifndef CKPTD_DAEMON_IPC_DRAIN_H
#define CKPTD_DAEMON_IPC_DRAIN_H

#include "daemon/session/session.h"

/* Has the saves written that are in memory. On success it takes the reply, which drain_review
 * completes and sends. */
ckptd_code drain_begin(connection *client, bool then_stop, json_out *reply, ckptd_error *error);

/* Tells the drains that await this save how it ended. */
void drain_note_outcome(const run *from, const save *work);

/* Answers the drains that are done, and stops the daemon if one asked for that. */
void drain_review(server *owner);

/* The connection is closing. */
void drain_leave(connection *client);

#endif
