/* A raw client of the test's own daemon, for saying what the library never would. */
#ifndef CKPTD_TESTS_SUPPORT_C_PEER_H
#define CKPTD_TESTS_SUPPORT_C_PEER_H

#include "common/format/meta.h"
#include "common/repo/epoch.h"
#include "proto/channel.h"
#include "proto/slot_table.h"
#include "tests/support/c/state.h"

typedef struct peer {
    int fd;
    inbox input;
    cJSON *message; /* the last one heard */
    folder run;
    epoch era;
    save_meta meta; /* of the next save; peer_send_save sets its step and counts its sequence */
} peer;

void peer_connect(peer *self);
/* Hangs up as a killed trainer would, without waiting for anything. */
void peer_close(peer *self);

/* Sends the bytes as they are, so a line needs its newline. It stops if the daemon hangs up. */
void peer_send(peer *self, const char *text, const int *fds, size_t fd_count);

/* Hears the next reply or outcome, and returns the error that it carries, which is also put in
 * fixture_error. Warnings go to fixture_warnings. The end of the stream is CKPTD_ERR_CLOSED. */
ckptd_code peer_hear(peer *self);
ckptd_code peer_ask(peer *self, const char *text, const int *fds, size_t fd_count);

/* Creates the run, begins an epoch and opens it on the daemon. */
ckptd_code peer_open_run(peer *self, const char *path);

typedef struct peer_slot {
    int fd;
    uint64_t table_offset;
    uint64_t table_bytes;
} peer_slot;

/* Copies the tensors, unchecked, into a new memfd, and their table after them. Close its fd. */
peer_slot peer_make_slot(const test_state *state, bool sealed);

/* A slot whose fd is negative is announced without a descriptor. */
void peer_send_save(peer *self, int64_t step, const peer_slot *slot);
/* Hears a save's reply and, if it was taken, its outcome. */
ckptd_code peer_await_save(peer *self);
ckptd_code peer_save(peer *self, int64_t step, const peer_slot *slot);

#endif
