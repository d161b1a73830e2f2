#include "client/python/native/fingerprint.h"

#include <stdint.h>

static void sum_words(const char *words, size_t height, size_t width, uint64_t *restrict row_sums,
                      uint64_t *restrict column_sums)
{
    memset(column_sums, 0, width * sizeof *column_sums);
    for (size_t row = 0; row < height; row++) {
        uint64_t sum = 0;
        for (size_t column = 0; column < width; column++) {
            int64_t word = 0;
            memcpy(&word, words + (row * width + column) * sizeof word, sizeof word);
            const uint64_t mixed = (uint64_t)word + (uint64_t)(word >> 32);
            sum += mixed;
            column_sums[column] += mixed;
        }
        row_sums[row] = sum;
    }
}

static int parse_address(PyObject *number, void *address)
{
    *(void **)address = PyLong_AsVoidPtr(number);
    return PyErr_Occurred() == NULL;
}

PyObject *fingerprint_sum_words(PyObject *Py_UNUSED(module), PyObject *args)
{
    void *words = NULL;
    Py_ssize_t height = 0;
    Py_ssize_t width = 0;
    void *row_sums = NULL;
    void *column_sums = NULL;
    if (!PyArg_ParseTuple(args, "O&nnO&O&", parse_address, &words, &height, &width, parse_address,
                          &row_sums, parse_address, &column_sums)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    sum_words(words, (size_t)height, (size_t)width, row_sums, column_sums);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}
