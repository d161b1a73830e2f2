/* ckptd._native: the library's verbs for Python. _native.pyi describes them. */
#include "client/python/native/call.h"
#include "client/python/native/handle.h"
#include "client/python/native/reader.h"
#include "client/python/native/rows.h"

static PyObject *describe_checkpoint(const ckptd_info *info)
{
    PyObject *problem = info->status == CKPTD_OK ? Py_NewRef(Py_None) : call_text(info->problem);
    return Py_BuildValue("NLN", call_text(info->path), (long long)info->step, problem);
}

static PyObject *describe_listing(const ckptd_listing *listing)
{
    const size_t count = ckptd_listing_count(listing);
    PyObject *items = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; items != NULL && i < count; i++) {
        PyObject *item = describe_checkpoint(ckptd_listing_get(listing, i));
        if (item == NULL || PyList_SetItem(items, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(items);
        }
    }
    return items;
}

static PyObject *list_run(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path = NULL;
    struct call call = {0};
    ckptd_listing *listing = NULL;
    if (!PyArg_ParseTuple(args, "y", &path) || !call_begin(&call) ||
        !call_end(&call, ckptd_list(path, &listing, &call.error))) {
        return NULL;
    }
    PyObject *items = describe_listing(listing);
    ckptd_listing_free(listing);
    return items;
}

static bool add_constants(PyObject *module)
{
    PyObject *dtypes = rows_dtype_names();
    const bool ok = PyModule_AddObjectRef(module, "DTYPES", dtypes) == 0 &&
                    PyModule_AddStringConstant(module, "VERSION", ckptd_version()) == 0 &&
                    PyModule_AddIntConstant(module, "MAX_STEP", CKPTD_MAX_STEP) == 0;
    Py_XDECREF(dtypes);
    return ok;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"open_run", handle_object_open, METH_VARARGS, NULL},
        {"open_reader", reader_object_open, METH_VARARGS, NULL},
        {"list_run", list_run, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyModuleDef definition = {
        .m_base = PyModuleDef_HEAD_INIT,
        .m_name = "ckptd._native",
        .m_size = -1,
        .m_methods = functions,
    };
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && !(add_constants(module) && handle_object_add_type(module) &&
                            reader_object_add_type(module))) {
        Py_CLEAR(module);
    }
    return module;
}
