/* What is asked of all sessions together. */
#ifndef CKPTD_DAEMON_SESSION_SESSION_TABLE_H
#define CKPTD_DAEMON_SESSION_SESSION_TABLE_H

#include "daemon/session/session.h"

void session_table_init(session_table *self, const session_services *services);

/* The session that this trainer had before it lost its connection, unless that is releasing; or
 * NULL. */
session *session_table_find(const session_table *self, const open_request *opened);

/* Whether the process may have one more. */
ckptd_code session_table_check_room(const session_table *self, pid_t pid, ckptd_error *error);

/* Has every save written that is held in memory. */
void session_table_flush(session_table *self);

void session_table_poll_progress(session_table *self);

/* The arrival number of the earliest job that is not over, or UINT64_MAX. */
uint64_t session_table_first_arrival(const session_table *self);

/* How many jobs are not over. */
size_t session_table_count_jobs(const session_table *self);

/* A number that changes when any session moves on. The wait for other ranks counts, since it has a
 * timeout of its own that their progress renews. */
uint64_t session_table_progress_mark(const session_table *self);

#endif
