/* The calls that give a list of checkpoints. */
#ifndef CKPTD_PYTHON_NATIVE_LISTING_H
#define CKPTD_PYTHON_NATIVE_LISTING_H

#include <Python.h>

/* list_run(path) */
PyObject *listing_list_run(PyObject *module, PyObject *args);

/* prune(path, options) */
PyObject *listing_prune(PyObject *module, PyObject *args);

#endif
