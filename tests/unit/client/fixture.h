/* A handle's lock and options without a handle, and a socket on which the test plays the daemon. */
#ifndef CKPTD_TESTS_UNIT_CLIENT_FIXTURE_H
#define CKPTD_TESTS_UNIT_CLIENT_FIXTURE_H

#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <signal.h>

#include "client/lib/base/waiter.h"
#include "proto/address.h"
#include "proto/channel.h"

/* Test(suite, name, ABORTS) passes if a checked table or an assertion stops it. */
#define ABORTS .signal = SIGABRT, .init = cr_redirect_stderr

extern handle_sync test_sync;

void fixture_init_sync(void);

/* Without the lock: has the threads end, so that they can be joined. */
void fixture_stop_threads(void);

/* With the lock: whether any warning so far has `text` in it. */
bool fixture_was_warned(const char *text);

/* With the lock. It polls, since not every change is announced. */
#define AWAIT(condition)                                                      \
    for (waiter wait_ = waiter_begin(&test_sync); !(condition);) {            \
        cr_assert_lt(waiter_elapsed_ms(&wait_), 30000, "never: " #condition); \
        fixture_pause();                                                      \
    }
void fixture_pause(void);

typedef struct mock_daemon {
    char folder[32];
    address place;
    int listen_fd;
    int fd;
    inbox input;
} mock_daemon;

/* Picks a path in a new temporary folder, and forbids the library to start a real daemon. */
void mock_init(mock_daemon *self);
void mock_free(mock_daemon *self);

/* These are for a test that holds the lock. They release it while they wait. */
void mock_listen(mock_daemon *self);
void mock_accept(mock_daemon *self);
/* The next line, valid until the next call; NULL once the client has shut its side down. */
const char *mock_read(mock_daemon *self);
/* It adds the newline. */
void mock_write(mock_daemon *self, const char *line);
void mock_hang_up(mock_daemon *self);

#endif
