/* The library's arrays of tensors and metrics, made from Python's tuples. */
#ifndef CKPTD_PYTHON_NATIVE_ROWS_H
#define CKPTD_PYTHON_NATIVE_ROWS_H

#include <Python.h>
#include <stdbool.h>

#include "ckptd.h"

struct rows {
    PyObject *tuple; /* of the rows; it keeps the names alive while the GIL is released */
    ckptd_tensor *tensors;
    uint64_t *dims;
    size_t count;
};

/* Each row is (name, alias_of) or (name, dtype, shape, data, size_bytes, device, stream). `data`
 * is an address, bytes or a bytearray, and `device` is negative for host memory. It may go on
 * with (part, offset, extent), then with (replica, replicas, replica_group), and then with
 * axis_order, a tuple or None. On failure an exception is set and there is nothing to free. */
bool rows_parse(struct rows *table, PyObject *rows);
void rows_free(struct rows *table);

/* `pairs` is a tuple of (name, value) that outlives the result, which you PyMem_Free. */
ckptd_metric *rows_parse_metrics(PyObject *pairs);

/* A tuple of the names of all dtypes. */
PyObject *rows_dtype_names(void);

#endif
