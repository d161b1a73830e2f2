#include "client/python/native/listing.h"

#include "client/python/native/call.h"
#include "client/python/native/options.h"

static PyObject *describe_metric(const void *info, size_t index)
{
    const ckptd_metric *metric = &((const ckptd_info *)info)->metrics[index];
    return Py_BuildValue("Nd", call_text(metric->name), metric->value);
}

static PyObject *describe_label(const void *info, size_t index)
{
    return call_text(((const ckptd_info *)info)->labels[index]);
}

static PyObject *describe_saved_label(const void *info, size_t index)
{
    return call_text(((const ckptd_info *)info)->saved_labels[index]);
}

static PyObject *text_or_none(const char *text)
{
    return text != NULL ? call_text(text) : Py_NewRef(Py_None);
}

static PyObject *tuple_of(const void *source, size_t count,
                          PyObject *(*describe)(const void *source, size_t index))
{
    PyObject *items = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; items != NULL && i < count; i++) {
        PyObject *item = describe(source, i);
        if (item == NULL || PyTuple_SetItem(items, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(items);
        }
    }
    return items;
}

#define COUNT(name) #name, (unsigned long long)info->name

static PyObject *describe_checkpoint(const void *listing, size_t index)
{
    const ckptd_info *info = ckptd_listing_get(listing, index);
    return Py_BuildValue(
        "{sN sN sN sN sN sN sN sN sK sK sK sK sK sK sK sK sK sK sK}", "path",
        PyUnicode_DecodeFSDefault(info->path), "problem", text_or_none(info->problem), "metrics",
        tuple_of(info, info->metric_count, describe_metric), "labels",
        tuple_of(info, info->label_count, describe_label), "saved_labels",
        tuple_of(info, info->saved_label_count, describe_saved_label), "name",
        text_or_none(info->name), "second_name", text_or_none(info->second_name), "duplicate_of",
        text_or_none(info->duplicate_of), COUNT(membership), COUNT(kind), COUNT(step),
        COUNT(commit), COUNT(lineage), COUNT(time_ms), COUNT(tensor_count), COUNT(nan_tensors),
        COUNT(raw_bytes), COUNT(stored_bytes), COUNT(new_bytes));
}

static PyObject *describe_and_free(ckptd_listing *listing)
{
    PyObject *items = tuple_of(listing, ckptd_listing_count(listing), describe_checkpoint);
    ckptd_listing_free(listing);
    return items;
}

PyObject *listing_list_run(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path = NULL;
    struct call call = {0};
    ckptd_listing *listing = NULL;
    if (!PyArg_ParseTuple(args, "y", &path) || !call_begin(&call) ||
        !call_end(&call, ckptd_list(path, &listing, &call.error))) {
        return NULL;
    }
    return describe_and_free(listing);
}

PyObject *listing_prune(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path = NULL;
    PyObject *given = NULL;
    ckptd_prune_options options;
    struct call call = {0};
    ckptd_listing *removed = NULL;
    if (!PyArg_ParseTuple(args, "yO", &path, &given) || !options_for_prune(given, &options) ||
        !call_begin(&call) ||
        !call_end(&call, ckptd_prune(path, &options, &removed, &call.error))) {
        return NULL;
    }
    return describe_and_free(removed);
}
