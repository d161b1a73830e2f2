#include "client/python/native/process.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct watched {
    int number;
    struct sigaction earlier;
    atomic_bool chaining; /* the earlier handler may in turn chain to this one */
} watched;

enum { WATCHED_COUNT = 2 };

static watched signals[WATCHED_COUNT] = {{.number = SIGTERM}, {.number = SIGUSR1}};
static atomic_int watching_pid;
static atomic_uint signal_count;
static pid_t failing_pid;

static bool is_function(const struct sigaction *action)
{
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static void chain(watched *which, siginfo_t *info, void *context)
{
    if (!is_function(&which->earlier) || atomic_exchange(&which->chaining, true)) {
        return;
    }
    if ((which->earlier.sa_flags & SA_SIGINFO) != 0) {
        which->earlier.sa_sigaction(which->number, info, context);
    } else {
        which->earlier.sa_handler(which->number);
    }
    which->chaining = false;
}

/* A forked worker still dies of SIGTERM. It outlives SIGUSR1, which is a warning to its parent. */
static void on_signal(int number, siginfo_t *info, void *context)
{
    watched *which = &signals[number == SIGTERM ? 0 : 1];
    if (watching_pid == getpid()) {
        signal_count++;
    } else if (number == SIGTERM && which->earlier.sa_handler == SIG_DFL) {
        sigaction(number, &which->earlier, NULL);
        (void)raise(number);
    }
    chain(which, info, context);
}

static bool is_installed(const watched *which, struct sigaction *current)
{
    sigaction(which->number, NULL, current);
    return current->sa_sigaction == on_signal;
}

PyObject *process_watch_signals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    watching_pid = getpid();
    for (watched *each = signals; each < signals + WATCHED_COUNT; each++) {
        struct sigaction current;
        if (!is_installed(each, &current)) {
            /* A Python handler runs only if the call that the signal interrupts returns. */
            const int restart = is_function(&current) ? current.sa_flags & SA_RESTART : SA_RESTART;
            const struct sigaction ours = {.sa_sigaction = on_signal,
                                           .sa_flags =
                                               SA_SIGINFO | SA_NODEFER | SA_ONSTACK | restart};
            each->earlier = current;
            sigaction(each->number, &ours, NULL);
        }
    }
    return Py_NewRef(Py_None);
}

PyObject *process_unwatch_signals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    for (watched *each = signals; each < signals + WATCHED_COUNT; each++) {
        struct sigaction current;
        if (is_installed(each, &current)) {
            sigaction(each->number, &each->earlier, NULL);
        }
    }
    watching_pid = 0;
    return Py_NewRef(Py_None);
}

PyObject *process_signal_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLong(signal_count);
}

/* Python has finalised by now. glibc lets a handler call exit again: the handlers that remain still
 * run, streams are flushed, and the later status counts. */
static void replace_success(int status, void *Py_UNUSED(argument))
{
    if ((status & 0xff) == EXIT_SUCCESS && failing_pid == getpid()) {
        exit(EXIT_FAILURE);
    }
}

PyObject *process_fail_at_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (failing_pid == 0 && on_exit(replace_success, NULL) != 0) {
        return PyErr_NoMemory();
    }
    failing_pid = getpid();
    return Py_NewRef(Py_None);
}

/* Python audits even id(), so this must cost next to nothing for an event that has no handler. */
static PyObject *pass_event_on(PyObject *handlers, PyObject *args)
{
    if (PyDict_Size(handlers) == 0) {
        return Py_NewRef(Py_None);
    }
    PyObject *handler = Py_XNewRef(PyDict_GetItem(handlers, PyTuple_GetItem(args, 0)));
    if (handler == NULL) {
        return Py_NewRef(Py_None);
    }
    PyObject *result = PyObject_CallObject(handler, args);
    Py_DECREF(handler);
    return result;
}

PyObject *process_audit_hook(PyObject *Py_UNUSED(module), PyObject *handlers)
{
    static PyMethodDef hook = {"ckptd_audit_hook", pass_event_on, METH_VARARGS, NULL};
    return PyCFunction_New(&hook, handlers);
}
