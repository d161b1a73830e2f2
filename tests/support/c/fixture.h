/* What Criterion tests need around the real daemon: a temporary folder, a private socket in it, and
 * the certainty that neither outlives the test. Use it as
 *
 *     TestSuite(name, .init = fixture_begin, .fini = fixture_end);
 */
#ifndef CKPTD_TESTS_SUPPORT_C_FIXTURE_H
#define CKPTD_TESTS_SUPPORT_C_FIXTURE_H

#include <criterion/criterion.h>
#include <stdbool.h>
#include <string.h>
#include <sys/types.h>

#include "ckptd.h"
#include "common/util/clock.h"

/* Makes the folder, enters it, and points CKPTD_SOCKET and CKPTD_DAEMON at this test's own. So
 * tests use relative paths, and the library starts a private daemon by itself. */
void fixture_begin(void);

/* Ends every daemon of this test, fails if one did not exit cleanly, and removes the folder. */
void fixture_end(void);

const char *fixture_socket(void);

/* Starts a daemon in the foreground, and waits until it listens. `program` is NULL for the real
 * one, and the flags end with NULL. */
pid_t fixture_start_daemon(const char *program, ...);

/* The pid of the daemon on this test's socket, or 0. */
pid_t fixture_daemon_pid(void);

/* Whether the daemon's reply to "status" holds `words`. */
bool fixture_status_has(const char *words);

/* Sends a signal to a process of this test, and waits until it has stopped or ended. Returns its
 * wait status. Signal 0 only waits. */
int fixture_signal(pid_t pid, int number);

extern ckptd_error fixture_error;

/* `call` must pass &fixture_error. */
#define MUST(call) cr_assert_eq((call), CKPTD_OK, "%s: %s", #call, fixture_error.message)
#define MUST_FAIL(call, expected, words)                                                      \
    do {                                                                                      \
        const ckptd_code code_ = (call);                                                      \
        cr_assert_eq(code_, expected, "%s gave %s: %s", #call, ckptd_code_name(code_),        \
                     code_ == CKPTD_OK ? "" : fixture_error.message);                         \
        cr_assert_not_null(strstr(fixture_error.message, words), "'%s' is not in: %s", words, \
                           fixture_error.message);                                            \
    } while (0)

/* Polls until the condition holds. The limit only ends a test that would hang. */
#define EVENTUALLY(condition)                                              \
    for (int polls_ = 0; !(condition); polls_++) {                         \
        cr_assert_lt(polls_, 20000, "it never came true: %s", #condition); \
        clock_sleep_ms(2);                                                 \
    }

/* Hooks that gather warnings, a line each, in fixture_warnings. */
ckptd_hooks fixture_hooks(void);
extern char fixture_warnings[16384];

#endif
