/* ckptd._native.Handle: a run that is open for writing. */
#ifndef CKPTD_PYTHON_NATIVE_HANDLE_H
#define CKPTD_PYTHON_NATIVE_HANDLE_H

#include <Python.h>
#include <stdbool.h>

bool handle_object_add_type(PyObject *module);

/* open_run(directory, options) */
PyObject *handle_object_open(PyObject *module, PyObject *args);
PyObject *handle_object_open_files(PyObject *module, PyObject *args);

#endif
