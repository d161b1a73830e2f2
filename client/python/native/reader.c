#include "client/python/native/reader.h"
#include "client/python/native/options.h"

#include "client/python/native/rows.h"

static PyTypeObject *reader_type;

struct reader_object *reader_object_new(PyObject *owner, struct call *call)
{
    struct reader_object *self = (struct reader_object *)PyType_GenericAlloc(reader_type, 0);
    if (self != NULL) {
        self->owner = Py_XNewRef(owner);
        self->call = call != NULL ? call : &self->own_call;
    }
    return self;
}

struct reader_object *reader_object_check(PyObject *object)
{
    struct reader_object *self = (struct reader_object *)object;
    if (!Py_IS_TYPE(object, reader_type) || self->reader == NULL || self->call->active) {
        call_raise(CKPTD_ERR_CLOSED, "the reader is closed or in use");
        return NULL;
    }
    return self;
}

static bool open_path(struct reader_object *self, const char *path, PyObject *given)
{
    ckptd_read_options options;
    if (!options_for_read(given, &options) || !call_begin(self->call)) {
        return false;
    }
    options.hooks = call_hooks(self->call);
    return call_end(self->call,
                    ckptd_reader_open(path, &options, &self->reader, &self->call->error));
}

PyObject *reader_object_open(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path = NULL;
    PyObject *given = NULL;
    if (!PyArg_ParseTuple(args, "yO", &path, &given)) {
        return NULL;
    }
    struct reader_object *self = reader_object_new(NULL, NULL);
    if (self != NULL && !open_path(self, path, given)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static PyObject *reader_info(PyObject *object, PyObject *Py_UNUSED(args))
{
    const struct reader_object *self = reader_object_check(object);
    if (self == NULL) {
        return NULL;
    }
    const ckptd_info *info = ckptd_reader_info(self->reader);
    if (info == NULL) {
        return call_raise(CKPTD_ERR_CLOSED, "the reader has no checkpoint");
    }
    return Py_BuildValue("NLKI", call_text(info->path), (long long)info->step,
                         (unsigned long long)info->commit, info->ranks);
}

static PyObject *describe_entry(const ckptd_entry *entry)
{
    PyObject *shape = PyTuple_New(entry->ndim);
    for (uint32_t i = 0; shape != NULL && i < entry->ndim; i++) {
        PyObject *extent = PyLong_FromUnsignedLongLong(entry->shape[i]);
        if (extent == NULL || PyTuple_SetItem(shape, i, extent) < 0) {
            Py_CLEAR(shape);
        }
    }
    return Py_BuildValue("szsNK", entry->name, entry->alias_of, ckptd_dtype_name(entry->dtype),
                         shape, (unsigned long long)entry->size_bytes);
}

static PyObject *reader_entries(PyObject *object, PyObject *Py_UNUSED(args))
{
    const struct reader_object *self = reader_object_check(object);
    if (self == NULL) {
        return NULL;
    }
    const size_t count = ckptd_reader_count(self->reader);
    PyObject *entries = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; entries != NULL && i < count; i++) {
        PyObject *entry = describe_entry(ckptd_reader_entry(self->reader, i));
        if (entry == NULL || PyList_SetItem(entries, (Py_ssize_t)i, entry) < 0) {
            Py_CLEAR(entries);
        }
    }
    return entries;
}

static PyObject *reader_kind(PyObject *object, PyObject *Py_UNUSED(args))
{
    const struct reader_object *self = reader_object_check(object);
    if (self == NULL) {
        return NULL;
    }
    const ckptd_info *info = ckptd_reader_info(self->reader);
    return PyLong_FromLong(info != NULL ? info->kind : CKPTD_PACKS);
}

static PyObject *reader_places(PyObject *object, PyObject *Py_UNUSED(args))
{
    const struct reader_object *self = reader_object_check(object);
    if (self == NULL) {
        return NULL;
    }
    const size_t count = ckptd_reader_count(self->reader);
    PyObject *places = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; places != NULL && i < count; i++) {
        const ckptd_entry *entry = ckptd_reader_entry(self->reader, i);
        PyObject *place = Py_BuildValue("izzz", (int)entry->file_format, entry->file_path,
                                        entry->file_key, entry->view_of);
        if (place == NULL || PyList_SetItem(places, (Py_ssize_t)i, place) < 0) {
            Py_CLEAR(places);
        }
    }
    return places;
}

/* Keeps a failure for fall_back. */
static bool end_read(struct reader_object *self, ckptd_code code)
{
    self->failure = self->call->error;
    self->failure.code = code;
    return call_end(self->call, code);
}

static PyObject *reader_verify(PyObject *object, PyObject *Py_UNUSED(args))
{
    struct reader_object *self = reader_object_check(object);
    const bool ok = self != NULL && call_begin(self->call) &&
                    end_read(self, ckptd_reader_verify(self->reader, &self->call->error));
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *reader_read(PyObject *object, PyObject *rows)
{
    struct rows table;
    if (!rows_parse(&table, rows)) {
        return NULL;
    }
    struct reader_object *self = reader_object_check(object);
    const bool ok = self != NULL && call_begin(self->call) &&
                    end_read(self, ckptd_reader_read(self->reader, table.tensors, table.count,
                                                     &self->call->error));
    rows_free(&table);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static bool add_file(struct reader_object *self, const ckptd_file *file, PyObject *files)
{
    PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)file->size_bytes);
    if (data == NULL) {
        return false;
    }
    char *bytes = PyBytes_AsString(data);
    const bool ok = call_begin(self->call) &&
                    call_end(self->call, ckptd_reader_read_file(self->reader, file->name, bytes,
                                                                &self->call->error)) &&
                    PyDict_SetItemString(files, file->name, data) == 0;
    Py_DECREF(data);
    return ok;
}

static PyObject *reader_files(PyObject *object, PyObject *Py_UNUSED(args))
{
    struct reader_object *self = reader_object_check(object);
    PyObject *files = self != NULL ? PyDict_New() : NULL;
    for (size_t i = 0; files != NULL && ckptd_reader_file(self->reader, i) != NULL; i++) {
        if (!add_file(self, ckptd_reader_file(self->reader, i), files)) {
            Py_CLEAR(files);
        }
    }
    return files;
}

static PyObject *reader_fall_back(PyObject *object, PyObject *Py_UNUSED(args))
{
    struct reader_object *self = reader_object_check(object);
    if (self == NULL) {
        return NULL;
    }
    if (self->failure.code == CKPTD_OK) {
        return Py_NewRef(Py_False);
    }
    if (!call_begin(self->call)) {
        return NULL;
    }
    self->call->error = self->failure;
    self->failure.code = CKPTD_OK;
    const ckptd_code code = ckptd_reader_fall_back(self->reader, &self->call->error);
    return call_end(self->call, code) ? Py_NewRef(Py_True) : NULL;
}

static void release(struct reader_object *self)
{
    ckptd_reader *reader = self->reader;
    self->reader = NULL;
    if (reader != NULL) {
        PyThreadState *thread = PyEval_SaveThread();
        ckptd_reader_close(reader);
        PyEval_RestoreThread(thread);
    }
}

static PyObject *reader_close(PyObject *object, PyObject *Py_UNUSED(args))
{
    struct reader_object *self = reader_object_check(object);
    if (self == NULL) {
        return NULL;
    }
    release(self);
    return Py_NewRef(Py_None);
}

static void reader_dealloc(PyObject *object)
{
    struct reader_object *self = (struct reader_object *)object;
    release(self);
    Py_XDECREF(self->owner);
    PyObject_Free(self);
    Py_DECREF(reader_type);
}

static PyMethodDef reader_methods[] = {
    {"info", reader_info, METH_NOARGS, NULL},
    {"entries", reader_entries, METH_NOARGS, NULL},
    {"kind", reader_kind, METH_NOARGS, NULL},
    {"places", reader_places, METH_NOARGS, NULL},
    {"verify", reader_verify, METH_NOARGS, NULL},
    {"read", reader_read, METH_O, NULL},
    {"fall_back", reader_fall_back, METH_NOARGS, NULL},
    {"files", reader_files, METH_NOARGS, NULL},
    {"close", reader_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

bool reader_object_add_type(PyObject *module)
{
    static PyType_Slot slots[] = {
        {Py_tp_methods, reader_methods},
        {Py_tp_dealloc, (void *)reader_dealloc},
        {0, NULL},
    };
    static PyType_Spec spec = {
        .name = "ckptd._native.Reader",
        .basicsize = sizeof(struct reader_object),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
        .slots = slots,
    };
    reader_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return reader_type != NULL && PyModule_AddType(module, reader_type) == 0;
}
