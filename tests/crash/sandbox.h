/* A crash test's scratch folder and processes. The library starts the daemons, as it would for a
 * user; they become the driver's children, so that it sees how each one ends. */
#ifndef CKPTD_TESTS_CRASH_SANDBOX_H
#define CKPTD_TESTS_CRASH_SANDBOX_H

#include <limits.h>

#include "tests/crash/control.h"

typedef struct sandbox_path {
    char text[PATH_MAX];
} sandbox_path;

/* Makes the scratch folder the working directory; the storage under test is "disk" in it. */
#define SANDBOX_DISK "disk"
#define SANDBOX_RUN SANDBOX_DISK "/run"

bool sandbox_open(const char *daemon_path, bool on_real_disk);
bool sandbox_close(void);

sandbox_path sandbox_join(const char *folder, const char *name);
bool sandbox_empty_disk(void);

/* Empties the disk, the record and the trace. */
bool sandbox_reset(void);

void sandbox_arm(side where, const fault *planned, uint64_t at);
void sandbox_heal(void);

/* Runs `life` in a child process, which may be killed but must not crash or complain. */
bool sandbox_start_trainer(bool (*life)(void));
bool sandbox_await_trainer(void);
bool sandbox_run_trainer(bool (*life)(void));

/* Sends the signal to every daemon and waits for them; with 0, reaps only those that have ended.
 * False if one crashed. */
bool sandbox_reap_daemons(int signal_number);

#endif
