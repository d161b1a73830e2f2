/* What belongs to the whole process: the signals that ask it to stop, its exit status, and its
 * audit hook.
 *
 * The handlers are in C, because Python's can be installed only from the main thread, run only
 * there, and lose a signal that reaches a child just after the fork. */
#ifndef CKPTD_PYTHON_NATIVE_PROCESS_H
#define CKPTD_PYTHON_NATIVE_PROCESS_H

#include <Python.h>

PyObject *process_watch_signals(PyObject *module, PyObject *args);
PyObject *process_unwatch_signals(PyObject *module, PyObject *args);
PyObject *process_signal_count(PyObject *module, PyObject *args);
PyObject *process_fail_at_exit(PyObject *module, PyObject *args);
PyObject *process_audit_hook(PyObject *module, PyObject *handlers);

#endif
