/* ckptd._native: the library's verbs for Python. _native.pyi describes them. */
#include "client/python/native/call.h"
#include "client/python/native/export.h"
#include "client/python/native/fingerprint.h"
#include "client/python/native/handle.h"
#include "client/python/native/listing.h"
#include "client/python/native/process.h"
#include "client/python/native/reader.h"
#include "client/python/native/rows.h"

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
        {"open_files", handle_object_open_files, METH_VARARGS, NULL},
        {"audit_hook", process_audit_hook, METH_O, NULL},
        {"open_reader", reader_object_open, METH_VARARGS, NULL},
        {"list_run", listing_list_run, METH_VARARGS, NULL},
        {"prune", listing_prune, METH_VARARGS, NULL},
        {"export", export_model, METH_VARARGS, NULL},
        {"sum_words", fingerprint_sum_words, METH_VARARGS, NULL},
        {"watch_signals", process_watch_signals, METH_NOARGS, NULL},
        {"unwatch_signals", process_unwatch_signals, METH_NOARGS, NULL},
        {"poll_count", call_poll_count, METH_NOARGS, NULL},
        {"signal_count", process_signal_count, METH_NOARGS, NULL},
        {"fail_at_exit", process_fail_at_exit, METH_NOARGS, NULL},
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
