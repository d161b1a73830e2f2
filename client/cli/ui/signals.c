#include "client/cli/ui/signals.h"

#include <signal.h>
#include <stddef.h>

static volatile sig_atomic_t stop_signal;

static void note_signal(int number)
{
    stop_signal = number;
}

static void defer(int number)
{
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN) {
        action.sa_handler = note_signal;
        action.sa_flags = (int)SA_RESETHAND;
        sigaction(number, &action, NULL);
    }
}

void signals_defer(void)
{
    defer(SIGINT);
    defer(SIGTERM);
    defer(SIGHUP);
}

int signals_interrupted(void *user)
{
    (void)user;
    return stop_signal != 0;
}

void signals_deliver(void)
{
    if (stop_signal != 0) {
        raise(stop_signal);
    }
}
