/* ckptd._native.Reader: one open checkpoint. */
#ifndef CKPTD_PYTHON_NATIVE_READER_H
#define CKPTD_PYTHON_NATIVE_READER_H

#include "client/python/native/call.h"

struct reader_object {
    PyObject ob_base;
    ckptd_reader *reader; /* NULL once closed */
    PyObject *owner;      /* the handle whose hooks it uses, if any */
    struct call *call;    /* the owner's, or own_call */
    struct call own_call;
    ckptd_error failure; /* of the last read */
};

bool reader_object_add_type(PyObject *module);

/* A reader that is not open yet. `owner` and `call` are both NULL for one with no handle. */
struct reader_object *reader_object_new(PyObject *owner, struct call *call);

/* `object` as an open reader, or NULL with an exception set. */
struct reader_object *reader_object_check(PyObject *object);

/* open_reader(path, options) */
PyObject *reader_object_open(PyObject *module, PyObject *args);

#endif
