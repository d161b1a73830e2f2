#include "client/python/native/rows.h"

#include "client/python/native/call.h"

enum { ALIAS_FIELDS = 2, VIEW_FIELDS = 5, SHAPE_FIELD = 2 };

/* A row has room in `dims` for its shape, then for its part's offset and extent, and last for its
 * axis order. */
static size_t room_for(size_t ndim)
{
    return 4 * (ndim + 1);
}

static bool parse_dtype(const char *name, ckptd_dtype *dtype)
{
    for (*dtype = CKPTD_BYTES; ckptd_dtype_name(*dtype) != NULL; (*dtype)++) {
        if (strcmp(ckptd_dtype_name(*dtype), name) == 0) {
            return true;
        }
    }
    call_raise(CKPTD_ERR_INVALID, "a tensor has an unknown dtype");
    return false;
}

static bool parse_data(PyObject *data, void **address)
{
    if (PyLong_Check(data)) {
        *address = PyLong_AsVoidPtr(data);
    } else if (PyBytes_Check(data)) {
        *address = PyBytes_AsString(data);
    } else if (PyByteArray_Check(data)) {
        *address = PyByteArray_AsString(data);
    } else {
        PyErr_SetString(PyExc_TypeError, "data must be an address, bytes or a bytearray");
    }
    return PyErr_Occurred() == NULL;
}

static bool parse_numbers(PyObject *tuple, uint32_t count, uint64_t *numbers)
{
    if (tuple == NULL || PyTuple_Size(tuple) != (Py_ssize_t)count) {
        call_raise(CKPTD_ERR_INVALID, "a part has another number of dimensions than its tensor");
        return false;
    }
    for (uint32_t i = 0; i < count; i++) {
        numbers[i] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(tuple, i));
        if (PyErr_Occurred() != NULL) {
            return false;
        }
    }
    return true;
}

static bool parse_part(PyObject *offset, PyObject *extent, ckptd_tensor *tensor, uint64_t *dims)
{
    const uint32_t count = tensor->part == CKPTD_RANGE ? 1 : tensor->ndim;
    tensor->part_offset = dims;
    tensor->part_extent = dims + count;
    return parse_numbers(offset, count, dims) && parse_numbers(extent, count, dims + count);
}

static bool parse_order(PyObject *order, ckptd_tensor *tensor, uint32_t *axes)
{
    if (order == Py_None) {
        return true;
    }
    if (!PyTuple_Check(order) || PyTuple_Size(order) != (Py_ssize_t)tensor->ndim) {
        call_raise(CKPTD_ERR_INVALID, "an axis order must be a tuple with each axis of its tensor");
        return false;
    }
    for (uint32_t i = 0; i < tensor->ndim; i++) {
        const unsigned long axis = PyLong_AsUnsignedLong(PyTuple_GetItem(order, i));
        if (PyErr_Occurred() != NULL) {
            return false;
        }
        axes[i] = axis < UINT32_MAX ? (uint32_t)axis : UINT32_MAX;
    }
    tensor->axis_order = axes;
    return true;
}

static bool parse_view(PyObject *row, ckptd_tensor *tensor, uint64_t *dims)
{
    const char *dtype = NULL;
    PyObject *shape = NULL;
    PyObject *view = NULL;
    if (!PyArg_ParseTuple(row, "ssO!sO!", &tensor->name, &dtype, &PyTuple_Type, &shape,
                          &tensor->alias_of, &PyTuple_Type, &view)) {
        return false;
    }
    tensor->ndim = (uint32_t)PyTuple_Size(shape);
    tensor->shape = dims;
    tensor->view = dims + tensor->ndim;
    return parse_dtype(dtype, &tensor->dtype) && parse_numbers(shape, tensor->ndim, dims) &&
           parse_numbers(view, 1 + tensor->ndim, dims + tensor->ndim);
}

static bool parse_row(PyObject *row, ckptd_tensor *tensor, uint64_t *dims)
{
    *tensor = CKPTD_TENSOR_INIT;
    if (PyTuple_Size(row) == ALIAS_FIELDS) {
        return PyArg_ParseTuple(row, "ss", &tensor->name, &tensor->alias_of);
    }
    if (PyTuple_Size(row) == VIEW_FIELDS) {
        return parse_view(row, tensor, dims);
    }
    const char *dtype = NULL;
    PyObject *shape = NULL;
    PyObject *data = NULL;
    PyObject *stream = NULL;
    unsigned long long size_bytes = 0;
    int device = 0;
    unsigned int part = CKPTD_WHOLE;
    PyObject *offset = NULL;
    PyObject *extent = NULL;
    unsigned long long group = 0;
    PyObject *order = Py_None;
    if (!PyArg_ParseTuple(row, "ssO!OKiO|IO!O!IIKO", &tensor->name, &dtype, &PyTuple_Type, &shape,
                          &data, &size_bytes, &device, &stream, &part, &PyTuple_Type, &offset,
                          &PyTuple_Type, &extent, &tensor->replica, &tensor->replicas, &group,
                          &order)) {
        return false;
    }
    tensor->ndim = (uint32_t)PyTuple_Size(shape);
    tensor->shape = dims;
    tensor->part = (ckptd_part)part;
    tensor->replica_group = group;
    tensor->size_bytes = size_bytes;
    if (device >= 0) {
        tensor->memory = CKPTD_CUDA;
        tensor->device = device;
        tensor->stream = PyLong_AsVoidPtr(stream);
    }
    return parse_data(data, &tensor->data) && parse_dtype(dtype, &tensor->dtype) &&
           parse_numbers(shape, tensor->ndim, dims) &&
           (part == CKPTD_WHOLE || parse_part(offset, extent, tensor, dims + tensor->ndim)) &&
           parse_order(order, tensor, (uint32_t *)(dims + 3 * ((size_t)tensor->ndim + 1)));
}

/* Also checks that every row is a tuple. */
static bool count_dims(const struct rows *table, size_t *total)
{
    for (size_t i = 0; i < table->count; i++) {
        PyObject *row = PyTuple_GetItem(table->tuple, (Py_ssize_t)i);
        if (!PyTuple_Check(row)) {
            PyErr_SetString(PyExc_TypeError, "a row must be a tuple");
            return false;
        }
        if (PyTuple_Size(row) > SHAPE_FIELD && PyTuple_Check(PyTuple_GetItem(row, SHAPE_FIELD))) {
            *total += room_for((size_t)PyTuple_Size(PyTuple_GetItem(row, SHAPE_FIELD)));
        }
    }
    return true;
}

static bool parse_rows(struct rows *table)
{
    size_t dim_count = 0;
    if (!count_dims(table, &dim_count)) {
        return false;
    }
    table->tensors = PyMem_Calloc(table->count + 1, sizeof(ckptd_tensor));
    table->dims = PyMem_Calloc(dim_count + 1, sizeof(uint64_t));
    if (table->tensors == NULL || table->dims == NULL) {
        PyErr_NoMemory();
        return false;
    }
    uint64_t *dims = table->dims;
    for (size_t i = 0; i < table->count; i++) {
        if (!parse_row(PyTuple_GetItem(table->tuple, (Py_ssize_t)i), &table->tensors[i], dims)) {
            return false;
        }
        dims += table->tensors[i].shape == NULL ? 0 : room_for(table->tensors[i].ndim);
    }
    return true;
}

bool rows_parse(struct rows *table, PyObject *rows)
{
    *table = (struct rows){.tuple = PySequence_Tuple(rows)};
    if (table->tuple == NULL) {
        return false;
    }
    table->count = (size_t)PyTuple_Size(table->tuple);
    if (!parse_rows(table)) {
        rows_free(table);
        return false;
    }
    return true;
}

void rows_free(struct rows *table)
{
    PyMem_Free(table->dims);
    PyMem_Free(table->tensors);
    Py_DECREF(table->tuple);
}

ckptd_metric *rows_parse_metrics(PyObject *pairs)
{
    const Py_ssize_t count = PyTuple_Size(pairs);
    ckptd_metric *metrics = PyMem_Calloc((size_t)count + 1, sizeof(ckptd_metric));
    if (metrics == NULL) {
        PyErr_NoMemory();
        return NULL;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *pair = PyTuple_GetItem(pairs, i);
        if (!PyArg_ParseTuple(pair, "sd", &metrics[i].name, &metrics[i].value)) {
            PyMem_Free(metrics);
            return NULL;
        }
    }
    return metrics;
}

PyObject *rows_dtype_names(void)
{
    Py_ssize_t count = 0;
    while (ckptd_dtype_name((ckptd_dtype)count) != NULL) {
        count++;
    }
    PyObject *names = PyTuple_New(count);
    for (Py_ssize_t i = 0; names != NULL && i < count; i++) {
        PyObject *name = PyUnicode_FromString(ckptd_dtype_name((ckptd_dtype)i));
        if (name == NULL || PyTuple_SetItem(names, i, name) < 0) {
            Py_CLEAR(names);
        }
    }
    return names;
}
