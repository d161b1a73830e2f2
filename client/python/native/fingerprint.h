/* The inner loop of a fingerprint in host memory. adapters/torch_fingerprints.py defines it. */
#ifndef CKPTD_PYTHON_NATIVE_FINGERPRINT_H
#define CKPTD_PYTHON_NATIVE_FINGERPRINT_H

#include <Python.h>

/* sum_words(words, height, width, row_sums, column_sums) */
PyObject *fingerprint_sum_words(PyObject *module, PyObject *args);

#endif
