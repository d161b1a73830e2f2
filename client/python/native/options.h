/* Fills the library's option structs from dicts that are keyed by the fields' names. */
#ifndef CKPTD_PYTHON_NATIVE_OPTIONS_H
#define CKPTD_PYTHON_NATIVE_OPTIONS_H

#include <Python.h>
#include <stdbool.h>

#include "ckptd.h"

/* Each fails with an exception set. Text is borrowed from the dict's bytes objects. */
bool options_for_open(PyObject *given, ckptd_options *options);
bool options_for_read(PyObject *given, ckptd_read_options *options);
bool options_for_removal(PyObject *given, ckptd_removal *options);
bool options_for_prune(PyObject *given, ckptd_prune_options *options);
bool options_for_export(PyObject *given, ckptd_export_options *options);

/* It borrows from the three tuples too. Free it with options_free_save, whatever the result. */
bool options_for_save(PyObject *given, PyObject *metrics, PyObject *labels, PyObject *files,
                      ckptd_save_options *options);
void options_free_save(ckptd_save_options *options);

/* `metadata` has each key and then its value. Whatever the result, the caller frees
 * target->metadata with PyMem_Free. */
bool options_for_file(PyObject *given, PyObject *metadata, ckptd_stock_file *target);

#endif
