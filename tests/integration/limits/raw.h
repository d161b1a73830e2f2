/* Messages and connections beyond those of a peer. */
#ifndef CKPTD_TESTS_INTEGRATION_LIMITS_RAW_H
#define CKPTD_TESTS_INTEGRATION_LIMITS_RAW_H

#include "tests/support/c/peer.h"

#define RAW_STATUS "{\"op\":\"status\"}\n"

/* Connects peers as another process: a child connects their sockets, and exits. */
void raw_connect_as_other(peer *peers, size_t count);

/* Opens the current folder as a run that no save will be sent to. */
ckptd_code raw_open(peer *self);

/* Sends a save with more fields, such as ",\"memory_only\":true", and hears its reply. Events
 * before that are passed over. */
ckptd_code raw_save(peer *self, const peer_slot *slot, const char *fields);

/* Starts a save of 16 MiB in windows, and fills the first 8. */
void raw_stall_in_windows(peer *self);
void raw_fill_last_window(peer *self, uint64_t sequence);

/* As the status gives it. */
size_t raw_count_connections(peer *self);

#endif
