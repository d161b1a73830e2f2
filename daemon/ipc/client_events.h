/* What a run tells its client, if it still has one, the log and the watchers. */
#ifndef CKPTD_DAEMON_IPC_CLIENT_EVENTS_H
#define CKPTD_DAEMON_IPC_CLIENT_EVENTS_H

#include "daemon/session/session.h"

/* Does nothing for CKPTD_OK. */
void client_events_warning(const run *self, const ckptd_error *warning);

void client_events_outcome(const run *self, const save *work);
void client_events_superseded(const run *self, const save *work);

/* How much of a windowed save's data has been consumed. The first lets the client start filling. */
void client_events_room(const run *self, const save *work);

/* Once, when a part that awaits other ranks has been written: its slot is free. */
void client_events_released(const run *self, save *work);

/* Says so if bytes have been written, or other ranks looked for, since the last call. */
void client_events_progress(run *self);

#endif
