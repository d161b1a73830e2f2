/* One call into the library: the GIL is released for it, and taken back inside its hooks. */
#ifndef CKPTD_PYTHON_NATIVE_CALL_H
#define CKPTD_PYTHON_NATIVE_CALL_H

#include <Python.h>
#include <stdbool.h>

#include "ckptd.h"

/* It must be zeroed at first, and must not move while the library holds its hooks. */
struct call {
    PyThreadState *thread; /* set while the GIL is released */
    PyObject *pending;     /* what a hook caught; raised once the library has returned */
    PyObject *progress;    /* borrowed, or NULL; called with the bytes done and their total */
    uint64_t polled_ms;
    bool active;
    bool stop; /* ends the library's waits */
    ckptd_error error;
};

ckptd_hooks call_hooks(struct call *call);

/* A number that grows while a call reads or is in one of the library's bounded waits. */
PyObject *call_poll_count(PyObject *module, PyObject *args);

/* Releases the GIL. Fails, with an exception set, if another call is under way. */
bool call_begin(struct call *call);

/* Takes the GIL back. Fails, with an exception set, on a failure or if a hook caught one. */
bool call_end(struct call *call, ckptd_code code);

/* Raises the ckptd.Error that fits `code`, and returns NULL. */
PyObject *call_raise(ckptd_code code, const char *message);

/* A str from text that may hold a file name in any encoding. */
PyObject *call_text(const char *text);

#endif
