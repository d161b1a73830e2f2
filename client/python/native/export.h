/* The call that exports a model. */
#ifndef CKPTD_PYTHON_NATIVE_EXPORT_H
#define CKPTD_PYTHON_NATIVE_EXPORT_H

#include <Python.h>

/* export(path, out, options, progress) */
PyObject *export_model(PyObject *module, PyObject *args);

#endif
